// What the kernel's files share. Only module.c knows Python.
#ifndef ZSHARD_KERNEL_H
#define ZSHARD_KERNEL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || UINTPTR_MAX != UINT64_MAX
#error "the kernel needs a 64-bit, little-endian machine"
#endif

// Or a function of the same name in the C library would be called in place of ours.
#pragma GCC visibility push(hidden)

enum {
  MOST_DIMS = 64,  // NumPy's limit
  LANES = 4,  // a CRC instruction takes three cycles, and one can start in each
  PAGE = 4096,
  HUGE_PAGE = 2 << 20,
  SEAL = 4,  // the bytes of a checksum
  IDENTITY = 32,  // the bytes in a footer that say whose chunk it is
  PLACE = 16,  // the bytes of a tile's offset and size in an index
};

// How a piece of work ended. A positive value is an errno.
enum { DONE = 0, DAMAGED = -1, STOPPED = -2 };

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline uint32_t load32(const uint8_t *at) {
  uint32_t value;
  memcpy(&value, at, sizeof value);
  return value;
}

static inline uint64_t load64(const uint8_t *at) {
  uint64_t value;
  memcpy(&value, at, sizeof value);
  return value;
}

static inline void store32(uint8_t *at, uint32_t value) { memcpy(at, &value, sizeof value); }

// A strided array. Strides are in bytes.
struct array {
  uint8_t *data;
  int ndim;
  int64_t itemsize;
  const ssize_t *shape, *strides;
};

// These mirror the records of the same names. executor/encoding.py packs them as 64-bit words.

struct tiling {
  int64_t tiles, tile_bytes, block, blocks, indexed;
  struct { int64_t tile, count; } dims[];
};

struct segment {
  int64_t first, count, start, stop, at, spacing, skip;
  struct { int64_t offset, size, stride; } dims[];  // the last size is that of one tile's part
};

struct range { int64_t offset, length; };

struct segments {
  const uint8_t *words;
  int64_t count, each;  // `each` is the size of one, in bytes
};

static inline const struct segment *segment_at(const struct segments *all, int64_t number) {
  return (const struct segment *)(all->words + number * all->each);
}

static inline int64_t sums_bytes(const struct tiling *t) { return SEAL * t->tiles * t->blocks; }
static inline int64_t footer_bytes(const struct tiling *t) { return sums_bytes(t) + IDENTITY + SEAL; }
static inline int64_t index_bytes(const struct tiling *t) {
  return t->indexed ? PLACE * t->tiles + SEAL : 0;
}

// Copies `count` elements that lie `*_stride` bytes apart.
static inline void copy_elements(uint8_t *to, int64_t to_stride, const uint8_t *from,
                                 int64_t from_stride, int64_t count, int64_t itemsize) {
  // With a constant size, the compiler turns each memcpy into one move.
#define EACH(size) \
  for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, size)
  if (to_stride == itemsize && from_stride == itemsize) memcpy(to, from, count * itemsize);
  else if (itemsize == 1) EACH(1);
  else if (itemsize == 2) EACH(2);
  else if (itemsize == 4) EACH(4);
  else if (itemsize == 8) EACH(8);
  else EACH(itemsize);
#undef EACH
}

// loops.c: the code that differs between processors.

// Bytes whose CRC32C is being taken. One processor can work on several such lanes at once.
struct lane {
  const uint8_t *at, *end;
  uint32_t crc;  // of all that came before `at`
};

// A strided copy, with its last dim innermost.
struct copy {
  uint8_t *to;
  const uint8_t *from;
  int64_t itemsize;
  int ndim;  // at least 2
  struct { int64_t size, to, from; } dims[MOST_DIMS + 3];
};

// Each takes at most `LANES` lanes.
struct loops {
  const char *name;
  void (*checksum)(struct lane *lanes, int count);
  void (*copy_and_checksum)(const struct copy *copy, struct lane *lanes, int count);
};

extern const struct loops *loops;
void choose_loops(bool portable);

static inline uint32_t crc32c(const uint8_t *data, int64_t length) {
  struct lane lane = {data, data + length, 0};
  loops->checksum(&lane, 1);
  return lane.crc;
}

// untile.c: from fetched bytes to a target. `tiling` is NULL for bytes with no checksums.

bool segment_fits(const struct segment *, const struct tiling *, int64_t buffer_bytes,
                  const struct array *out);
bool untile(const struct segment *, const struct tiling *, const uint8_t *sums,
            const uint8_t *buffer, const struct array *out);

// tile.c: from a source to sealed tiles.

struct tiler {
  const struct tiling *tiling;
  const uint8_t *data;
  int64_t itemsize;
  int last;  // the innermost dim
  struct { int64_t tile, count, length, stride, index; } dims[MOST_DIMS];
  int64_t from;  // how many bytes of a large tile are done
  uint32_t crc;  // and their checksum
  bool is_done;
};

// The tiles that one call of `tile_some` has completed, and the bytes that it has made.
struct tiled { int64_t first, count, bytes; };

bool source_fits(const struct array *source, const struct tiling *);
void start_tiling(struct tiler *, const struct array *source, const struct tiling *);
struct tiled tile_some(struct tiler *, uint8_t *to, int64_t room, uint8_t *sums);

// system.c: system calls.

// A table, so that tests can make any call fail.
struct system_calls {
  int (*open)(const char *path, int flags);
  ssize_t (*read)(int fd, void *to, size_t length, int64_t offset, bool may_wait);
  ssize_t (*write)(int fd, const void *from, size_t length);
  int (*fsync)(int fd);
  int (*mkdir)(const char *path);
};
extern __attribute__((visibility("default"))) struct system_calls zshard_system_calls;

int open_file(const char *path, int flags);
int sync_file(int fd);
bool set_direct(int fd, bool direct);
bool is_in_memory(int fd);
void read_huge_page(int fd, int64_t offset);
void start_reading(int fd, int64_t offset, int64_t length);
void start_writeback(int fd, int64_t length);
bool has_version(int fd, const char *version);

// Reports are seldom, since each takes the GIL. One that returns false stops the work.
struct progress {
  bool (*report)(struct progress *);
  int64_t bytes;  // done since the last report
  double due;
};
bool advance(struct progress *, int64_t bytes);

// read.c

struct read {
  const char *path, *footer_path, *version;  // the last two may be NULL
  int64_t offset, size, footer_offset, nbytes;
  const struct tiling *tiling;
  const uint8_t *identity;
  struct segments segments;
  const struct range *ranges;
  int64_t range_count;
  struct array out;
};

// Sets `*done` to the number of reads that are complete.
int run_reads(const struct read *, int64_t count, uint8_t *buffer, struct progress *, int64_t *done);

// prefetch.c

struct prefetch *start_prefetch(const struct read *, int64_t first, int64_t count);
void await_prefetch(struct prefetch *, int64_t read);
void end_prefetch(struct prefetch *);

// write.c

// A chunk, or if `tiling` is NULL, the bytes of `source` as they are.
struct part {
  const char *path;  // of the file that it starts; NULL if it follows the part before
  const char *footer_path;  // NULL if the footer ends the chunk
  const struct tiling *tiling;
  const uint8_t *identity;
  struct array source;
};

struct writes {
  const char **folders;  // parents first; the first is the root, which must exist
  int64_t folder_count;
  const struct part *parts;
  int64_t part_count;
  uint8_t *buffer;  // starts on a page
  int64_t buffer_bytes;
};

enum { LEAST_WRITE_BUFFER = 2 * PAGE };

// Sets `*culprit` to the path that a failure is about.
int run_writes(const struct writes *, struct progress *, const char **culprit);

#pragma GCC visibility pop
#endif

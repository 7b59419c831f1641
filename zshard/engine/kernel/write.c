// Running a batch of writes to files: make folders, tile, checksum, write and sync.
#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
  // So many files are written before any is synced, so that they share journal commits.
  UNSYNCED_FILES = 32,
  // A direct write waits for the disk, which costs a smaller file more than the page cache does.
  LEAST_DIRECT_BYTES = 256 << 10,
  WRITEBACK_BYTES = 4 << 20,
};

struct writer {
  uint8_t *buffer;
  int64_t capacity, used;
  struct progress *progress;
  struct { const char *path; int fd; } unsynced[UNSYNCED_FILES];
  int unsynced_count;
  const char *path;  // that of the current call
  int fd;
  int64_t written;
  bool is_direct;
};

// Writes the buffer's first bytes.
static int send(struct writer *w, int64_t length) {
  // Direct I/O leaves the copy to the device. It needs whole pages, and not every file system has it.
  if (!w->written && length >= LEAST_DIRECT_BYTES) w->is_direct = set_direct(w->fd, true);
  for (int64_t at = 0; at < length;) {
    if (w->is_direct && length - at < PAGE) w->is_direct = set_direct(w->fd, false);
    int64_t wanted = length - at - (w->is_direct ? (length - at) % PAGE : 0);
    ssize_t count = zshard_system_calls.write(w->fd, w->buffer + at, wanted);
    if (count >= 0) at += count;
    else if (errno == EINVAL && w->is_direct) w->is_direct = set_direct(w->fd, false);
    else if (errno != EINTR) return errno;
  }
  w->written += length;
  memmove(w->buffer, w->buffer + length, w->used -= length);
  return DONE;
}

// Leaves about a quarter of the buffer free, or more.
static int make_room(struct writer *w) {
  if (w->used < w->capacity - w->capacity / 4) return DONE;
  int status = send(w, w->used - w->used % PAGE);
  // Only whole stretches: Linux would write a part-filled large page twice.
  if (!status && !w->is_direct && w->written >= WRITEBACK_BYTES)
    start_writeback(w->fd, w->written - w->written % WRITEBACK_BYTES);
  return status;
}

static int append(struct writer *w, const uint8_t *data, int64_t length) {
  int status = DONE;
  while (length && !(status = make_room(w))) {
    int64_t count = least(length, w->capacity - w->used);
    memcpy(w->buffer + w->used, data, count);
    w->used += count, data += count, length -= count;
  }
  return status;
}

static int sync_files(struct writer *w) {
  while (w->unsynced_count) {
    int fd = w->unsynced[--w->unsynced_count].fd, status = sync_file(fd);
    w->path = w->unsynced[w->unsynced_count].path;
    if (close(fd) && !status && errno != EINTR) status = errno;
    if (status) return status;
    if (!advance(w->progress, 0)) return STOPPED;
  }
  return DONE;
}

static int end_file(struct writer *w) {
  if (w->fd < 0) return DONE;
  int status = send(w, w->used);
  if (!status) start_writeback(w->fd, 0);
  w->fd = -1;
  return status;
}

// A crashed save may have left a hard link here, to a file of another checkpoint.
static int open_to_write(const char *path) {
  int fd = open_file(path, O_WRONLY | O_CREAT | O_EXCL);
  if (fd >= 0 || errno != EEXIST) return fd;
  struct stat old;
  if (!stat(path, &old) && S_ISREG(old.st_mode) && old.st_nlink > 1 && unlink(path)) return -1;
  return open_file(path, O_WRONLY | O_CREAT | O_TRUNC);
}

static int begin_file(struct writer *w, const char *path) {
  int status = end_file(w);
  if (!status && w->unsynced_count == UNSYNCED_FILES) status = sync_files(w);
  if (status) return status;
  if ((w->fd = open_to_write(w->path = path)) < 0) return errno;
  w->unsynced[w->unsynced_count].path = path;
  w->unsynced[w->unsynced_count++].fd = w->fd;
  w->written = w->is_direct = 0;
  return DONE;
}

// Writes a chunk's tiles, and puts their checksums and places in its tail.
static int write_tiles(struct writer *w, const struct part *part, uint8_t *sums, uint8_t *index) {
  const struct tiling *tiling = part->tiling;
  int64_t unreported = part->source.itemsize;
  for (int dim = 0; dim < part->source.ndim; dim++) unreported *= part->source.shape[dim];
  uint64_t place[2] = {0, tiling->tile_bytes + SEAL};
  struct tiler tiler;
  for (start_tiling(&tiler, &part->source, tiling); !tiler.is_done;) {
    int status = make_room(w);
    if (status) return status;
    struct tiled made = tile_some(&tiler, w->buffer + w->used, w->capacity - w->used, sums);
    w->used += made.bytes;
    for (int64_t tile = 0; tiling->indexed && tile < made.count; tile++, place[0] += place[1])
      memcpy(index + PLACE * (made.first + tile), place, PLACE);
    int64_t bytes = least(made.bytes, unreported);  // padding and checksums are not progress
    unreported -= bytes;
    if (!advance(w->progress, bytes)) return STOPPED;
  }
  return DONE;
}

static void seal(uint8_t *data, int64_t sealed_bytes) {
  store32(data + sealed_bytes - SEAL, crc32c(data, sealed_bytes - SEAL));
}

static int write_chunk(struct writer *w, const struct part *part) {
  int64_t footer = footer_bytes(part->tiling), index = index_bytes(part->tiling);
  uint8_t *tail = malloc(footer + index);
  if (!tail) return ENOMEM;
  // What they hold for a tile that lies outside the array.
  memset(tail, 0, footer);
  memset(tail + footer, 0xFF, index);
  int status = write_tiles(w, part, tail, tail + footer);
  memcpy(tail + sums_bytes(part->tiling), part->identity, IDENTITY);
  seal(tail, footer);
  if (index) seal(tail + footer, index);
  if (!status && part->footer_path) status = begin_file(w, part->footer_path);
  if (!status) status = append(w, tail, footer + index);
  free(tail);
  return status;
}

static int write_part(struct writer *w, const struct part *part) {
  int status = part->path ? begin_file(w, part->path) : DONE;
  if (status) return status;
  return part->tiling ? write_chunk(w, part) : append(w, part->source.data, part->source.shape[0]);
}

static int make_folder(struct writer *w, const char *path) {
  while (zshard_system_calls.mkdir(w->path = path) && errno != EEXIST)
    if (errno != EINTR) return errno;
  return advance(w->progress, 0) ? DONE : STOPPED;
}

static int sync_folder(struct writer *w, const char *path) {
  int fd = open_file(w->path = path, O_RDONLY);
  if (fd < 0) return errno;
  int status = sync_file(fd);
  close(fd);
  // How file systems say that they lack the call.
  const int unsupported[] = {EINVAL, ENOSYS, ENOTSUP, EOPNOTSUPP, EPERM, EXDEV};
  for (size_t i = 0; i < sizeof unsupported / sizeof *unsupported; i++)
    if (status == unsupported[i]) status = DONE;
  return status || advance(w->progress, 0) ? status : STOPPED;
}

int run_writes(const struct writes *batch, struct progress *progress, const char **culprit) {
  struct writer w = {
      .buffer = batch->buffer, .capacity = batch->buffer_bytes, .progress = progress, .fd = -1};
  int status = DONE;
  // Never make the root folder: if it is gone, the save was abandoned and must fail.
  for (int64_t i = 1; !status && i < batch->folder_count; i++)
    status = make_folder(&w, batch->folders[i]);
  for (int64_t i = 0; !status && i < batch->part_count; i++) status = write_part(&w, batch->parts + i);
  if (!status) status = end_file(&w);
  if (!status) status = sync_files(&w);
  for (int64_t i = batch->folder_count - 1; !status && i >= 0; i--)
    status = sync_folder(&w, batch->folders[i]);
  while (w.unsynced_count) close(w.unsynced[--w.unsynced_count].fd);
  *culprit = w.path;
  return status;
}

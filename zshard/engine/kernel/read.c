// Running a batch of reads from files: open, fetch, check and untile.
#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define SEALED 0x48674BC7u  // the CRC32C of any bytes followed by their own

struct reader {
  const struct read *reads;
  int64_t count, current;
  uint8_t *buffer;
  const char *path;  // of the open file, which reads of one pack share
  int fd;
  bool is_cold;  // some bytes were not in the page cache; until then, prefetching only costs time
  struct prefetch *prefetch;
  uint8_t *tail;
  const struct read *tail_of;
};

static int fetch_from_file(struct reader *r, int fd, int64_t offset, uint8_t *to, int64_t length) {
  while (length) {
    ssize_t count = zshard_system_calls.read(fd, to, length, offset, r->is_cold);
    if (count > 0) {
      to += count, offset += count, length -= count;
    } else if (!r->is_cold) {
      r->is_cold = true;
      if (!is_in_memory(fd)) r->prefetch = start_prefetch(r->reads, r->current, r->count);
      await_prefetch(r->prefetch, r->current);
    } else if (count == 0) {
      return DAMAGED;
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return DONE;
}

// Bytes of the current chunk. Their offset may come from its index, so it may be anything.
static int fetch(struct reader *r, uint64_t offset, uint8_t *to, int64_t length) {
  const struct read *read = r->reads + r->current;
  if (length > read->size || offset > (uint64_t)(read->size - length)) return DAMAGED;
  return fetch_from_file(r, r->fd, read->offset + offset, to, length);
}

static bool is_same_chunk(const struct read *a, const struct read *b) {
  return a->tiling == b->tiling && a->offset == b->offset && strcmp(a->path, b->path) == 0 &&
         memcmp(a->identity, b->identity, IDENTITY) == 0;
}

static int fetch_separate_footer(struct reader *r, const char *path, int64_t length) {
  int fd = open_file(path, O_RDONLY | O_NONBLOCK);
  if (fd < 0) return DAMAGED;
  bool fits = lseek(fd, 0, SEEK_END) == length;
  int status = fits ? fetch_from_file(r, fd, 0, r->tail, length) : DAMAGED;
  close(fd);
  return status;
}

static int fetch_tail(struct reader *r) {
  const struct read *read = r->reads + r->current;
  if (r->tail_of && is_same_chunk(r->tail_of, read)) return DONE;
  int64_t footer = footer_bytes(read->tiling), index = index_bytes(read->tiling);
  free(r->tail);
  r->tail_of = read;
  if (!(r->tail = malloc(footer + index))) return ENOMEM;
  int status = read->footer_path ? fetch_separate_footer(r, read->footer_path, footer + index)
                                 : fetch(r, read->footer_offset, r->tail, footer + index);
  if (status) return status;
  bool is_sound = crc32c(r->tail, footer) == SEALED &&
                  (!index || crc32c(r->tail + footer, index) == SEALED) &&
                  memcmp(r->tail + sums_bytes(read->tiling), read->identity, IDENTITY) == 0;
  return is_sound ? DONE : DAMAGED;
}

// Fetches segments `first` to `stop`, with one call for all that is adjacent in the file.
static int fetch_step(struct reader *r, int64_t first, int64_t stop, uint8_t **placed) {
  const struct read *read = r->reads + r->current;
  const struct tiling *tiling = read->tiling;
  uint64_t offset = 0;
  int64_t at = 0, length = 0;
  *placed = NULL;
  for (int64_t number = first; number < stop; number++) {
    const struct segment *s = segment_at(&read->segments, number);
    // A tile's own checksum follows it. Fetching that too makes whole tiles adjacent.
    int64_t wanted = s->spacing - (tiling && s->stop < tiling->tile_bytes ? SEAL : 0);
    for (int64_t tile = 0; tile < s->count; tile++) {
      uint64_t start = s->start;
      if (tiling && tiling->indexed) {
        uint64_t place = load64(r->tail + footer_bytes(tiling) + PLACE * (s->first + tile));
        if (__builtin_add_overflow(start, place, &start)) return DAMAGED;
      }
      // Linux copies fastest when both sides are equally far into a page.
      if (!*placed) *placed = r->buffer + (read->offset + start) % PAGE;
      int64_t to = s->at + tile * s->spacing;
      if (start != offset + length || to != at + length) {
        int status = fetch(r, offset, *placed + at, length);
        if (status) return status;
        offset = start, at = to, length = 0;
      }
      length += wanted;
    }
  }
  return fetch(r, offset, *placed + at, length);
}

static int run_read(struct reader *r) {
  const struct read *read = r->reads + r->current;
  const struct segments *segments = &read->segments;
  await_prefetch(r->prefetch, r->current);
  if (!r->path || strcmp(r->path, read->path)) {
    if (r->fd >= 0) close(r->fd);
    r->fd = open_file(r->path = read->path, O_RDONLY | O_NONBLOCK);  // never wait on a named pipe
    if (r->fd < 0) return errno;
  }
  int status = read->tiling ? fetch_tail(r) : DONE;
  for (int64_t number = 0, stop = 0; !status && number < segments->count;) {
    // A step's segments share the buffer, and the next step starts it anew.
    do stop++;
    while (stop < segments->count && segment_at(segments, stop)->at);
    uint8_t *fetched;
    for (status = fetch_step(r, number, stop, &fetched); !status && number < stop; number++)
      if (!untile(segment_at(segments, number), read->tiling, r->tail, fetched, &read->out))
        status = DAMAGED;
  }
  return !status && read->version && !has_version(r->fd, read->version) ? DAMAGED : status;
}

int run_reads(const struct read *reads, int64_t count, uint8_t *buffer, struct progress *progress,
              int64_t *done) {
  struct reader r = {.reads = reads, .count = count, .buffer = buffer, .fd = -1};
  int status = DONE;
  while (r.current < count && !(status = run_read(&r))) {
    if (!advance(progress, reads[r.current++].nbytes)) {
      status = STOPPED;
      break;
    }
  }
  end_prefetch(r.prefetch);
  if (r.fd >= 0) close(r.fd);
  free(r.tail);
  *done = r.current;
  return status;
}

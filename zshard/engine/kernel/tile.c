// Copying a chunk's elements into tiles, with their padding and checksums.
#include "kernel.h"

enum { IN_CACHE_BYTES = 2 << 20, MOST_ABREAST = 16 };

// The source holds the chunk's elements. Whatever more the tiles cover is padding.
bool source_fits(const struct array *source, const struct tiling *tiling) {
  int64_t bytes = source->itemsize, tiles = 1;
  for (int dim = 0; dim < source->ndim; dim++) {
    int64_t tile = tiling->dims[dim].tile, count = tiling->dims[dim].count;
    if (tile < 1 || source->shape[dim] < 1 || (source->shape[dim] - 1) / tile >= count) return false;
    if (__builtin_mul_overflow(bytes, tile, &bytes)) return false;
    if (__builtin_mul_overflow(tiles, count, &tiles)) return false;
  }
  return bytes == tiling->tile_bytes && tiles == tiling->tiles;
}

void start_tiling(struct tiler *t, const struct array *source, const struct tiling *tiling) {
  t->tiling = tiling;
  t->data = source->data;
  t->itemsize = source->itemsize;
  t->from = t->crc = t->is_done = 0;
  t->last = source->ndim ? source->ndim - 1 : 0;
  for (int dim = 0; dim <= t->last; dim++) {
    t->dims[dim].tile = source->ndim ? tiling->dims[dim].tile : 1;
    t->dims[dim].count = source->ndim ? tiling->dims[dim].count : 1;
    t->dims[dim].length = source->ndim ? source->shape[dim] : 1;
    t->dims[dim].stride = source->ndim ? source->strides[dim] : 0;
    t->dims[dim].index = 0;
  }
  // Rows that are whole and adjacent, such as a convolution's, are copied as one longer row.
  for (; t->last > 0; t->last--) {
    int64_t length = t->dims[t->last].length, stride = t->dims[t->last].stride;
    if (t->dims[t->last].count != 1 || t->dims[t->last].tile != length) break;
    if (length > 1 && t->dims[t->last - 1].stride != length * stride) break;
    t->dims[t->last - 1].tile *= length;
    t->dims[t->last - 1].length *= length;
    if (length > 1) t->dims[t->last - 1].stride = stride;
  }
}

// Where one of the current tiles' rows starts in the source. NULL if the row is padding.
static const uint8_t *find_row(const struct tiler *t, int64_t row) {
  const uint8_t *start = t->data;
  for (int dim = t->last - 1; dim >= 0; dim--) {
    int64_t tile = t->dims[dim].tile, at = t->dims[dim].index * tile + (dim ? row % tile : row);
    if (at >= t->dims[dim].length) return NULL;
    start += at * t->dims[dim].stride;
    if (dim) row /= tile;
  }
  return start;
}

// Copies `bytes` of each of `count` tiles. It goes row by row, so the source is read in order.
static void gather(const struct tiler *t, int count, int64_t bytes, uint8_t *to) {
  const int64_t size = t->itemsize, spacing = t->tiling->tile_bytes + SEAL;
  const int64_t width = t->dims[t->last].tile, stride = t->dims[t->last].stride;
  const int64_t length = t->dims[t->last].length, origin = t->dims[t->last].index * width;
  int64_t row = t->from / size / width, column = t->from / size % width;
  for (int64_t left = bytes / size; left > 0; row++, column = 0) {
    const uint8_t *source = find_row(t, row);
    int64_t wanted = least(width - column, left);
    for (int number = 0; number < count; number++) {
      uint8_t *target = to + number * spacing;
      int64_t at = origin + number * width + column;
      int64_t held = source && at < length ? least(length - at, wanted) : 0;
      if (held) copy_elements(target, size, source + at * stride, stride, held, size);
      if (held < wanted) memset(target + held * size, 0, (wanted - held) * size);
    }
    to += wanted * size;
    left -= wanted;
  }
}

// Checksums come from the copy, so they match what is written even if the source changes.
static void checksum(struct tiler *t, int count, int64_t bytes, uint8_t *data, uint8_t *sums) {
  const int64_t block = t->tiling->block, tile_bytes = t->tiling->tile_bytes;
  struct lane lanes[MOST_ABREAST] = {{0}};
  for (int number = 0; number < count; number++)
    lanes[number] = (struct lane){data + number * (tile_bytes + SEAL), NULL, t->crc};
  for (int64_t at = t->from, stop = t->from + bytes; at < stop;) {
    int64_t length = least(block - at % block, stop - at);
    for (int number = 0; number < count; number++) lanes[number].end = lanes[number].at + length;
    for (int first = 0; first < count; first += LANES)
      loops->checksum(lanes + first, (int)least(count - first, LANES));
    for (int number = 0; number < count; number++)
      store32(sums + SEAL * (number * t->tiling->blocks + at / block), lanes[number].crc);
    at += length;
  }
  t->from += bytes;
  t->crc = lanes[0].crc;
  for (int number = 0; number < count && t->from == tile_bytes; number++)
    store32(data + number * (tile_bytes + SEAL) + bytes, lanes[number].crc);
}

static int64_t stored_tiles(const struct tiler *t, int dim) {
  return (t->dims[dim].length - 1) / t->dims[dim].tile + 1;
}

static void move_past(struct tiler *t, int count) {
  t->from = t->crc = 0;
  int dim = t->last;
  for (t->dims[dim].index += count; dim && t->dims[dim].index == stored_tiles(t, dim);) {
    t->dims[dim].index = 0;
    t->dims[--dim].index++;
  }
  t->is_done = t->dims[0].index == stored_tiles(t, 0);
}

// Makes the next few neighbouring tiles, or the next part of a large one. `room` must hold at
// least an element and a checksum.
struct tiled tile_some(struct tiler *t, uint8_t *to, int64_t room, uint8_t *sums) {
  const int64_t tile_bytes = t->tiling->tile_bytes;
  int64_t first = 0;
  for (int dim = 0; dim <= t->last; dim++) first = first * t->dims[dim].count + t->dims[dim].index;
  room = least(room, IN_CACHE_BYTES + t->itemsize + MOST_ABREAST * SEAL);
  int64_t abreast = least(stored_tiles(t, t->last) - t->dims[t->last].index, MOST_ABREAST);
  int count = t->from ? 0 : (int)least(abreast, room / (tile_bytes + SEAL));
  int64_t bytes = tile_bytes;
  if (!count) {
    count = 1;
    bytes = least(tile_bytes - t->from, (room - SEAL) / t->itemsize * t->itemsize);
  }
  gather(t, count, bytes, to);
  checksum(t, count, bytes, to, sums + SEAL * first * t->tiling->blocks);
  if (t->from < tile_bytes) return (struct tiled){first, 0, bytes};
  move_past(t, count);
  return (struct tiled){first, count, count * (bytes + SEAL)};
}

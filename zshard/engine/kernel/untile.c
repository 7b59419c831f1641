// Checking a fetched segment against its footer while copying its elements into place.
#include "kernel.h"

// No buffer or tile is larger, and sums of a few such numbers cannot overflow.
#define LARGEST ((int64_t)1 << 60)

static bool is_within(int64_t value, int64_t low, int64_t high) {
  return low <= value && value <= high;
}

static bool is_whole_blocks(const struct segment *s, const struct tiling *tiling) {
  return is_within(s->first, 0, tiling->tiles - s->count) && s->stop <= tiling->tile_bytes &&
         s->start % tiling->block == 0 &&
         (s->stop % tiling->block == 0 || s->stop == tiling->tile_bytes);
}

// Shapes and strides come from files, so nothing is copied before this has passed.
bool segment_fits(const struct segment *s, const struct tiling *tiling, int64_t buffer_bytes,
                  const struct array *out) {
  if (!is_within(s->start, 0, LARGEST) || !is_within(s->stop, s->start + 1, LARGEST)) return false;
  int64_t length = s->stop - s->start;
  if (s->spacing != length + (tiling ? SEAL : 0) || !is_within(s->at, 0, buffer_bytes)) return false;
  if (!is_within(s->count, 1, (buffer_bytes - s->at) / s->spacing)) return false;
  if (s->count > 1 && !(tiling && out->ndim)) return false;
  if ((tiling && !is_whole_blocks(s, tiling)) || !is_within(s->skip, 0, length)) return false;
  int64_t spare = length - s->skip - out->itemsize;
  for (int dim = 0; dim < out->ndim && spare >= 0; dim++) {
    int64_t offset = s->dims[dim].offset, size = s->dims[dim].size, stride = s->dims[dim].stride;
    int64_t copies = dim == out->ndim - 1 ? s->count : 1;
    if (!is_within(offset, 0, out->shape[dim])) return false;
    if (!is_within(size, 1, (out->shape[dim] - offset) / copies)) return false;
    if (size > 1 && !is_within(stride, 0, spare / (size - 1))) return false;
    spare -= (size - 1) * stride;
  }
  return spare >= 0;
}

// Adds an inner dim, which extends the one before if it continues it on both sides.
static void add_dim(struct copy *copy, int64_t size, int64_t to, int64_t from) {
  if (size == 1) return;
  int dim = copy->ndim - 1;
  if (dim > 0 && copy->dims[dim].to == size * to && copy->dims[dim].from == size * from)
    size *= copy->dims[dim].size;
  else
    dim = copy->ndim++;
  copy->dims[dim].size = size;
  copy->dims[dim].to = to;
  copy->dims[dim].from = from;
}

// The copy of `count` of a segment's tiles, from its tile `first`, in the order of the target.
static void plan_copy(struct copy *copy, const struct segment *s, int64_t first, int count,
                      const uint8_t *buffer, const struct array *out) {
  copy->to = out->data;
  copy->from = buffer + s->at + first * s->spacing + s->skip;
  copy->itemsize = out->itemsize;
  for (int dim = 0; dim < 2; dim++) {
    copy->dims[dim].size = 1;
    copy->dims[dim].to = copy->dims[dim].from = 0;
  }
  copy->ndim = 1;
  for (int dim = 0; dim < out->ndim; dim++) {
    int64_t size = s->dims[dim].size, stride = out->strides[dim];
    copy->to += s->dims[dim].offset * stride;
    if (dim == out->ndim - 1) {
      copy->to += first * size * stride;
      add_dim(copy, count, size * stride, s->spacing);
    }
    add_dim(copy, size, stride, s->dims[dim].stride);
  }
  if (copy->ndim == 1) copy->ndim = 2;
}

// The footer's checksum of a tile's first bytes, which end with a block.
static uint32_t sum_of(const struct tiling *tiling, const uint8_t *sums, int64_t tile, int64_t bytes) {
  return bytes ? load32(sums + SEAL * (tile * tiling->blocks + (bytes - 1) / tiling->block)) : 0;
}

// False if the bytes are damaged, in which case some of them may already be in `out`.
bool untile(const struct segment *s, const struct tiling *tiling, const uint8_t *sums,
            const uint8_t *buffer, const struct array *out) {
  for (int64_t first = 0; first < s->count; first += LANES) {
    int count = (int)least(s->count - first, LANES), lane_count = 0;
    struct lane lanes[LANES];
    uint32_t expected[LANES];
    for (int number = 0; tiling && number < count; number++) {
      int64_t tile = s->first + first + number, length = s->stop - s->start;
      const uint8_t *data = buffer + s->at + (first + number) * s->spacing;
      bool is_sealed = s->stop == tiling->tile_bytes;
      if (is_sealed && load32(data + length) != sum_of(tiling, sums, tile, s->stop)) return false;
      // The footer has a checksum at the end of every block, so a lane may start at any of them.
      int64_t blocks = (length - 1) / tiling->block + 1;
      int64_t parts = least(blocks, LANES / count);
      for (int64_t part = 0; part < parts; part++) {
        int64_t start = blocks * part / parts * tiling->block;
        int64_t stop = least(blocks * (part + 1) / parts * tiling->block, length);
        uint32_t seed = sum_of(tiling, sums, tile, s->start + start);
        expected[lane_count] = sum_of(tiling, sums, tile, s->start + stop);
        lanes[lane_count++] = (struct lane){data + start, data + stop, seed};
      }
    }
    struct copy copy;
    plan_copy(&copy, s, first, count, buffer, out);
    loops->copy_and_checksum(&copy, lanes, lane_count);
    for (int lane = 0; lane < lane_count; lane++)
      if (lanes[lane].crc != expected[lane]) return false;
  }
  return true;
}

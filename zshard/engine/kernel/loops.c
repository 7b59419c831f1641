// The inner loops, written once and compiled for each kind of processor.
#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum {
  LINE = 64,
  TURN = LINE / LANES,
  PREFETCH_BYTES = 2048,
  // Less than this is likely to be in the cache, or to be wanted there.
  LEAST_STREAMED_BYTES = 32 << 10,
  // A streaming store is slow unless the rest of its cache line follows.
  LEAST_STREAMED_ROW = 4 * LINE,
};

// Each adds eight bytes to a CRC register, which holds the inverse of the checksum.
typedef uint64_t crc_word(uint64_t state, uint64_t word);
typedef void stream_vector(uint8_t *to, const uint8_t *from);

static uint32_t table[8][256];

static void fill_table(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t state = byte;
    for (int zeros = 0; zeros < 8; zeros++) {
      for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? 0x82F63B78 : 0);
      table[zeros][byte] = state;
    }
  }
}

// Four lanes advance in step, so that none waits for its own last instruction.
struct turns {
  const uint8_t *ends[LANES];  // of the length that all the lanes have
  uint64_t states[LANES];
  int64_t at;  // counts up to zero, which saves the loop a register
};

// Missing lanes repeat the first, which costs no more than waiting would.
ALWAYS_INLINE struct turns start_turns(const struct lane *lanes, int count) {
  struct turns turns = {{0}, {0}, 0};
  if (!count) return turns;
  int64_t shortest = INT64_MAX;
  for (int i = 0; i < count; i++) shortest = least(shortest, lanes[i].end - lanes[i].at);
  turns.at = -(shortest - shortest % TURN);
#pragma GCC unroll 4
  for (int i = 0; i < LANES; i++) {
    turns.ends[i] = lanes[i < count ? i : 0].at - turns.at;
    turns.states[i] = ~lanes[i < count ? i : 0].crc;
  }
  return turns;
}

// Checksums a cache line's worth of bytes in all.
ALWAYS_INLINE void take_turn(struct turns *turns, crc_word *crc) {
  if (!turns->at) return;
#pragma GCC unroll 2
  for (int word = 0; word < TURN; word += 8)
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i++)
      turns->states[i] = crc(turns->states[i], load64(turns->ends[i] + turns->at + word));
  turns->at += TURN;
}

ALWAYS_INLINE void finish_turns(struct turns *turns, struct lane *lanes, int count, crc_word *crc) {
  while (turns->at) take_turn(turns, crc);
#pragma GCC unroll 4
  for (int i = 0; i < LANES; i++) {
    if (i >= count) break;
    const uint8_t *at = turns->ends[i], *end = lanes[i].end;
    uint64_t state = turns->states[i];
    for (; end - at >= 8; at += 8) state = crc(state, load64(at));
    for (; at < end; at++) state = state >> 8 ^ table[0][(state ^ *at) & 255];
    lanes[i].at = end;
    lanes[i].crc = ~(uint32_t)state;
  }
}

static inline bool suits_streaming(const struct copy *copy, int vector) {
  int last = copy->ndim - 1;
  if (copy->dims[last].to != copy->itemsize || copy->dims[last].from != copy->itemsize) return false;
  int64_t bytes = copy->dims[last].size * copy->itemsize, unbroken = bytes;
  uint64_t addresses = (uintptr_t)copy->to | bytes;
  for (int dim = last - 1; dim >= 0; dim--) {
    if (unbroken == bytes && copy->dims[dim].to == bytes) unbroken *= copy->dims[dim].size;
    bytes *= copy->dims[dim].size;
    addresses |= copy->dims[dim].to;
  }
  return addresses % vector == 0 && unbroken >= LEAST_STREAMED_ROW && bytes >= LEAST_STREAMED_BYTES;
}

// Checksums a line for each line that it copies. The copy waits for memory and the checksum for
// arithmetic, so together they take little longer than the copy alone. Streaming stores do not
// first read the lines that they overwrite, which halves the traffic.
ALWAYS_INLINE void copy_and_checksum(const struct copy *copy, struct lane *lanes, int count,
                                     crc_word *crc, stream_vector *stream, const int vector) {
  struct turns turns = start_turns(lanes, count);
  const int last = copy->ndim - 1;
  const int64_t itemsize = copy->itemsize, run = copy->dims[last].size * itemsize;
  const int64_t runs = copy->dims[last - 1].size;
  const int64_t to_step = copy->dims[last - 1].to, from_step = copy->dims[last - 1].from;
  int64_t index[MOST_DIMS + 3], to_offset = 0, from_offset = 0, owed = 0;
  memset(index, 0, copy->ndim * sizeof *index);
  for (int dim = 0; dim >= 0;) {
    for (int64_t number = 0; number < runs; number++) {
      uint8_t *to = copy->to + to_offset + number * to_step;
      const uint8_t *from = copy->from + from_offset + number * from_step;
      int64_t at = 0;
      if (stream) {
        for (; at + LINE <= run; at += LINE) {
          __builtin_prefetch((const void *)((uintptr_t)from + at + PREFETCH_BYTES));
#pragma GCC unroll 4
          for (int i = 0; i < LINE; i += vector) stream(to + at + i, from + at + i);
          take_turn(&turns, crc);
        }
        for (int64_t i = at; i < run; i += vector) stream(to + i, from + i);
      } else {
        copy_elements(to, copy->dims[last].to, from, copy->dims[last].from, copy->dims[last].size,
                      itemsize);
      }
      for (owed += run - at; owed >= LINE && turns.at; owed -= LINE) take_turn(&turns, crc);
    }
    for (dim = last - 2; dim >= 0; dim--) {
      int64_t step = ++index[dim] < copy->dims[dim].size ? 1 : 1 - index[dim];
      to_offset += step * copy->dims[dim].to;
      from_offset += step * copy->dims[dim].from;
      if (step == 1) break;
      index[dim] = 0;
    }
  }
  finish_turns(&turns, lanes, count, crc);
}

// The loops for one way to take a CRC, with ordinary stores.
#define DEFINE_LOOPS(name, target)                                                         \
  target static void name##_checksum(struct lane *lanes, int count) {                      \
    struct turns turns = start_turns(lanes, count);                                        \
    finish_turns(&turns, lanes, count, name##_crc);                                        \
  }                                                                                        \
  target static void name##_copy(const struct copy *copy, struct lane *lanes, int count) { \
    copy_and_checksum(copy, lanes, count, name##_crc, NULL, 1);                            \
  }

static inline uint64_t portable_crc(uint64_t state, uint64_t word) {
  word ^= state;
  state = 0;
#pragma GCC unroll 8
  for (int byte = 0; byte < 8; byte++) state ^= table[7 - byte][word >> 8 * byte & 255];
  return state;
}
DEFINE_LOOPS(portable, )
static const struct loops portable_loops = {"portable", portable_checksum, portable_copy};

#if defined(__x86_64__)
#define SSE42 __attribute__((target("sse4.2")))
#define AVX __attribute__((target("avx")))

SSE42 static inline uint64_t native_crc(uint64_t state, uint64_t word) {
  return _mm_crc32_u64(state, word);
}
DEFINE_LOOPS(native, SSE42)

static inline void stream16(uint8_t *to, const uint8_t *from) {
  _mm_stream_si128((void *)to, _mm_loadu_si128((const void *)from));
}

AVX static inline void stream32(uint8_t *to, const uint8_t *from) {
  _mm256_stream_si256((void *)to, _mm256_loadu_si256((const void *)from));
}

// The fence shows the streamed bytes to other threads, and to a device that copies them.
SSE42 static void sse_copy(const struct copy *copy, struct lane *lanes, int count) {
  if (suits_streaming(copy, 16)) copy_and_checksum(copy, lanes, count, native_crc, stream16, 16);
  else native_copy(copy, lanes, count);
  _mm_sfence();
}

AVX static void avx_copy(const struct copy *copy, struct lane *lanes, int count) {
  if (suits_streaming(copy, 32)) copy_and_checksum(copy, lanes, count, native_crc, stream32, 32);
  else sse_copy(copy, lanes, count);
  _mm_sfence();
}

static const struct loops *native_loops(void) {
  static const struct loops avx = {"AVX", native_checksum, avx_copy};
  static const struct loops sse = {"SSE4.2", native_checksum, sse_copy};
  if (!__builtin_cpu_supports("sse4.2")) return NULL;
  return __builtin_cpu_supports("avx") ? &avx : &sse;
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__ARM_FEATURE_CRC32))
static inline uint64_t native_crc(uint64_t state, uint64_t word) {
  __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
  return state;
}
DEFINE_LOOPS(native, )

static const struct loops *native_loops(void) {
  static const struct loops arm = {"Arm CRC32", native_checksum, native_copy};
#ifndef __ARM_FEATURE_CRC32
  if (!(getauxval(AT_HWCAP) & HWCAP_CRC32)) return NULL;
#endif
  return &arm;
}

#else
static const struct loops *native_loops(void) { return NULL; }
#endif

const struct loops *loops;

void choose_loops(bool portable) {
  const struct loops *native = native_loops();
  if (!loops) fill_table();
  loops = native && !portable ? native : &portable_loops;
}

// Bringing a batch's files into the page cache ahead of the reader, on threads that mostly wait.
//
// A hint alone would fill the cache with small pages, which take four times the processor's time
// to fill and twice the time to read. Only a fault asks for a huge page, and a fault blocks.
#include "kernel.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { THREADS = 8, PIECES_AHEAD = 32 };

// Bytes of one file, within one huge page of it.
struct piece {
  const char *path;
  int64_t start, stop;
  int64_t read;  // the first that needs it
  bool is_done;
};

struct prefetch {
  pthread_mutex_t lock;
  pthread_cond_t has_room, has_arrived;
  pthread_t threads[THREADS];
  int thread_count;
  struct piece *pieces;
  int64_t count, capacity;
  int64_t taken, needed;  // how many pieces the threads have begun, and the reader has asked for
  bool is_ending;
};

// Extends one of the last few pieces if it can: ranges of a footer and of tiles come in turn.
static bool add_piece(struct prefetch *p, struct piece piece) {
  for (int64_t number = p->count - 1; number >= 0 && number >= p->count - 4; number--) {
    struct piece *other = p->pieces + number;
    if (piece.start / HUGE_PAGE == other->start / HUGE_PAGE && piece.start <= other->stop + PAGE &&
        other->start <= piece.stop + PAGE && strcmp(piece.path, other->path) == 0) {
      other->start = least(other->start, piece.start);
      other->stop = piece.stop > other->stop ? piece.stop : other->stop;
      return true;
    }
  }
  if (p->count == p->capacity) {
    struct piece *more = realloc(p->pieces, (p->capacity = 2 * p->count + 64) * sizeof *more);
    if (!more) return false;
    p->pieces = more;
  }
  p->pieces[p->count++] = piece;
  return true;
}

static bool add_read(struct prefetch *p, const struct read *read, int64_t number) {
  for (const struct range *range = read->ranges; range < read->ranges + read->range_count; range++) {
    int64_t start = read->offset + range->offset, end = start + range->length;
    for (int64_t stop; start < end; start = stop) {
      stop = least(start - start % HUGE_PAGE + HUGE_PAGE, end);
      if (!add_piece(p, (struct piece){read->path, start, stop, number, false})) return false;
    }
  }
  return true;
}

// A failure does no harm here. The reader will meet it again, and report it.
static void fetch_piece(const struct piece *piece) {
  int fd = open_file(piece->path, O_RDONLY | O_NONBLOCK);
  if (fd < 0) return;
  struct stat status;
  int64_t length = piece->stop - piece->start;
  // Only where all of the huge page is wanted, so that no spare byte is read.
  if (piece->start % HUGE_PAGE == 0 && length > PAGE &&
      (length == HUGE_PAGE || (fstat(fd, &status) == 0 && status.st_size == piece->stop)))
    read_huge_page(fd, piece->start);
  start_reading(fd, piece->start, length);
  close(fd);
}

static void *work(void *argument) {
  struct prefetch *p = argument;
  pthread_mutex_lock(&p->lock);
  while (!p->is_ending && p->taken < p->count) {
    if (p->taken >= p->needed + PIECES_AHEAD) {
      pthread_cond_wait(&p->has_room, &p->lock);
      continue;
    }
    struct piece *piece = p->pieces + p->taken++;
    pthread_mutex_unlock(&p->lock);
    fetch_piece(piece);
    pthread_mutex_lock(&p->lock);
    piece->is_done = true;
    if (piece == p->pieces + p->needed) pthread_cond_signal(&p->has_arrived);
  }
  pthread_mutex_unlock(&p->lock);
  return NULL;
}

// For reads `first` to `count`. NULL if there is no memory for it, and the reads then go without.
struct prefetch *start_prefetch(const struct read *reads, int64_t first, int64_t count) {
  struct prefetch *p = calloc(1, sizeof *p);
  if (!p) return NULL;
  for (int64_t number = first; number < count && add_read(p, reads + number, number);) number++;
  pthread_mutex_init(&p->lock, NULL);
  pthread_cond_init(&p->has_room, NULL);
  pthread_cond_init(&p->has_arrived, NULL);
  // The threads inherit this mask, so that signals still go to the program's own.
  sigset_t all, usual;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  while (p->thread_count < least(p->count - 1, THREADS) &&
         pthread_create(p->threads + p->thread_count, NULL, work, p) == 0)
    p->thread_count++;
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
  return p;
}

void await_prefetch(struct prefetch *p, int64_t read) {
  if (!p || !p->thread_count) return;
  pthread_mutex_lock(&p->lock);
  while (p->needed < p->count && p->pieces[p->needed].read <= read) {
    if (p->pieces[p->needed].is_done) {
      p->needed++;
      pthread_cond_signal(&p->has_room);
    } else {
      pthread_cond_wait(&p->has_arrived, &p->lock);
    }
  }
  pthread_mutex_unlock(&p->lock);
}

void end_prefetch(struct prefetch *p) {
  if (!p) return;
  pthread_mutex_lock(&p->lock);
  p->is_ending = true;
  pthread_cond_broadcast(&p->has_room);
  pthread_mutex_unlock(&p->lock);
  while (p->thread_count) pthread_join(p->threads[--p->thread_count], NULL);
  pthread_cond_destroy(&p->has_arrived);
  pthread_cond_destroy(&p->has_room);
  pthread_mutex_destroy(&p->lock);
  free(p->pieces);
  free(p);
}

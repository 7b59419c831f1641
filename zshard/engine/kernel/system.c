// System calls, and what stands in for those that only some systems have.
#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/vfs.h>
#endif
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static const double REPORT_SECONDS = 0.05;
// Linux cuts a longer hint down to what the device reads ahead, which may be no more than this.
enum { HINT_BYTES = 128 << 10 };

static int call_open(const char *path, int flags) { return open(path, flags | O_CLOEXEC, 0666); }

static int call_mkdir(const char *path) { return mkdir(path, 0777); }

// Unless it `may_wait`, it reads only what is in the page cache, and fails if nothing is.
static ssize_t call_read(int fd, void *to, size_t length, int64_t offset, bool may_wait) {
  if (may_wait) return pread(fd, to, length, offset);
#ifdef RWF_NOWAIT
  return preadv2(fd, &(struct iovec){to, length}, 1, offset, RWF_NOWAIT);
#else
  errno = EAGAIN;
  return -1;
#endif
}

struct system_calls zshard_system_calls = {call_open, call_read, write, fsync, call_mkdir};

int open_file(const char *path, int flags) {
  int fd;
  do fd = zshard_system_calls.open(path, flags);
  while (fd < 0 && errno == EINTR);
  return fd;
}

int sync_file(int fd) {
  while (zshard_system_calls.fsync(fd))
    if (errno != EINTR) return errno;
  return DONE;
}

// Whether the file now bypasses the page cache.
bool set_direct(int fd, bool direct) {
#ifdef O_DIRECT
  return fcntl(fd, F_SETFL, direct ? O_DIRECT : 0) == 0 && direct;
#else
  (void)fd, (void)direct;
  return false;
#endif
}

// Whether the file is on tmpfs, which refuses a read that may not wait although none has to.
bool is_in_memory(int fd) {
#ifdef __linux__
  enum { TMPFS = 0x01021994 };
  struct statfs status;
  return fstatfs(fd, &status) == 0 && status.f_type == TMPFS;
#else
  (void)fd;
  return false;
#endif
}

// The mapping is never touched, so a file that is cut short cannot raise SIGBUS.
void read_huge_page(int fd, int64_t offset) {
#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_READ)
  void *map = mmap(NULL, HUGE_PAGE, PROT_READ, MAP_SHARED, fd, offset);
  if (map == MAP_FAILED) return;
  // MADV_RANDOM keeps Linux from also reading the huge page after it.
  if (madvise(map, HUGE_PAGE, MADV_HUGEPAGE) == 0 && madvise(map, HUGE_PAGE, MADV_RANDOM) == 0)
    madvise(map, PAGE, MADV_POPULATE_READ);
  munmap(map, HUGE_PAGE);
#else
  (void)fd, (void)offset;
#endif
}

void start_reading(int fd, int64_t offset, int64_t length) {
#ifdef POSIX_FADV_WILLNEED
  for (int64_t done = 0; done < length; done += HINT_BYTES)
    posix_fadvise(fd, offset + done, length - done, POSIX_FADV_WILLNEED);
#else
  (void)fd, (void)offset, (void)length;
#endif
}

// Starts sending a file's first bytes to disk, or all if `length` is 0, so that it works while we do.
void start_writeback(int fd, int64_t length) {
#ifdef SYNC_FILE_RANGE_WRITE
  sync_file_range(fd, 0, length, SYNC_FILE_RANGE_WRITE);
#else
  (void)fd, (void)length;
#endif
}

// The same text as the local store's `version`.
bool has_version(int fd, const char *version) {
  struct stat status;
  long long nanoseconds;
  char found[48];
  if (fstat(fd, &status)) return false;
  if (__builtin_mul_overflow(status.st_mtim.tv_sec, 1000000000LL, &nanoseconds)) return false;
  if (__builtin_add_overflow(nanoseconds, status.st_mtim.tv_nsec, &nanoseconds)) return false;
  snprintf(found, sizeof found, "%lld %lld", (long long)status.st_size, nanoseconds);
  return strcmp(found, version) == 0;
}

bool advance(struct progress *progress, int64_t bytes) {
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  double now = clock.tv_sec + clock.tv_nsec / 1e9;
  progress->bytes += bytes;
  if (now < progress->due) return true;
  progress->due = now + REPORT_SECONDS;
  return progress->report(progress);
}

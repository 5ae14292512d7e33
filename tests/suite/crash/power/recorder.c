// Preloaded into the server: records its changes to files, and kills it at a chosen one.
//
//   RECORDER_ROOT    Only files under this folder count.
//   RECORDER_TRACE   Gets "KIND OFFSET SIZE LENGTH PATH\n" and LENGTH bytes for each change.
//                    SIZE is the file's afterwards. A sync covers the first OFFSET records.
//   RECORDER_TRAP    Once this file exists, it holds "SKIPPED MORE PATTERN". After SKIPPED changes
//                    that match as "KIND PATH OFFSET", the next match starts a count of MORE changes.
//   RECORDER_IGNORED Syncs of the paths that match this have no effect.
//
// A change and its record are made under one lock, so the trace has the true order. Calls that
// bypass libc go unseen: the test notices, since it compares the trace with the real files.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define ALIAS(name, target) extern __typeof(name) name __attribute__((alias(#target)))

static const char *root, *trap_path, *ignored;
static int trace;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long records, skipped, more;
static char pattern[256];

__attribute__((constructor)) static void start(void) {
    trace = syscall(SYS_openat, AT_FDCWD, getenv("RECORDER_TRACE"),
                    O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    trap_path = getenv("RECORDER_TRAP");
    ignored = getenv("RECORDER_IGNORED");
    root = getenv("RECORDER_ROOT");
}

// Puts the path of `fd` in `path`, with "." for the root. False if it has none under the root.
static int locate(int fd, char *path) {
    struct stat status;
    char link[32], target[PATH_MAX] = "";
    if (!root || fstat(fd, &status) || !status.st_nlink) return 0;
    if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) return 0;
    sprintf(link, "/proc/self/fd/%d", fd);
    size_t length = strlen(root);
    if (readlink(link, target, PATH_MAX / 2) < 0 || strncmp(target, root, length)) return 0;
    if (target[length] && target[length] != '/') return 0;
    return sprintf(path, ".%s", target + length);
}

// The same for a name, which need not exist.
static int locate_at(int folder, const char *name, char *path) {
    const char *slash = strrchr(name, '/'), *last = slash ? slash + 1 : name;
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s.", (int)(last - name), name);
    int fd = syscall(SYS_openat, folder, parent, O_PATH | O_CLOEXEC), length = locate(fd, path);
    if (fd >= 0) close(fd);
    return length && snprintf(path + length, NAME_MAX, "/%s", last);
}

// Takes the lock for a change, unless the trap springs first.
static void begin(const char *kind, const char *path, long offset) {
    char text[PATH_MAX + 64] = "";
    pthread_mutex_lock(&lock);
    if (!*pattern) {
        int fd = syscall(SYS_openat, AT_FDCWD, trap_path, O_RDONLY | O_CLOEXEC);
        if (fd < 0) return;
        if (read(fd, text, sizeof pattern) > 0) sscanf(text, "%ld %ld %255[^\n]", &skipped, &more, pattern);
        close(fd);
    }
    snprintf(text, sizeof text, "%s %s %ld", kind, path, offset);
    if (*pattern && skipped >= 0 && !fnmatch(pattern, text, 0)) skipped--;
    if (skipped < 0 && more-- == 0) {
        kill(getpid(), SIGKILL);
        for (;;) pause();
    }
}

// Records the change unless `result` says that it failed, and lets go of the lock.
static long end(long result, const char *kind, const char *path, int fd, long offset,
                const void *data, size_t length) {
    int error = errno;
    if (result >= 0) {
        struct stat status = {0};
        char header[PATH_MAX + 96];
        fstat(fd, &status);
        struct iovec parts[] = {{header, 0}, {(void *)data, length}};
        parts[0].iov_len = sprintf(header, "%s %ld %ld %zu %s\n", kind, offset, status.st_size, length, path);
        if (syscall(SYS_writev, trace, parts, 2) != (long)(parts[0].iov_len + length)) abort();
        records++;
    }
    pthread_mutex_unlock(&lock);
    errno = error;
    return result;
}

static int open_at(int folder, const char *name, int flags, va_list rest) {
    char path[PATH_MAX];
    int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
    int counts = flags & (O_CREAT | O_TRUNC) && locate_at(folder, name, path);
    if (counts) begin("create", path, 0);
    int fd = syscall(SYS_openat, folder, name, flags, mode);
    return counts ? end(fd, "create", path, fd, 0, "", 0) : fd;
}

int open(const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int fd = open_at(AT_FDCWD, name, flags, rest);
    va_end(rest);
    return fd;
}
ALIAS(open64, open);

ssize_t write(int fd, const void *data, size_t length) {
    char path[PATH_MAX];
    if (!locate(fd, path)) return syscall(SYS_write, fd, data, length);
    begin("write", path, lseek(fd, 0, SEEK_CUR));
    long written = syscall(SYS_write, fd, data, length);
    return end(written, "write", path, fd, lseek(fd, 0, SEEK_CUR) - written, data, written);
}

ssize_t pwrite(int fd, const void *data, size_t length, off_t offset) {
    char path[PATH_MAX];
    int counts = locate(fd, path);
    if (counts) begin("write", path, offset);
    long written = syscall(SYS_pwrite64, fd, data, length, offset);
    return counts ? end(written, "write", path, fd, offset, data, written) : written;
}
ALIAS(pwrite64, pwrite);

int ftruncate(int fd, off_t size) {
    char path[PATH_MAX];
    int counts = locate(fd, path);
    if (counts) begin("resize", path, size);
    int result = syscall(SYS_ftruncate, fd, size);
    return counts ? end(result, "resize", path, fd, 0, "", 0) : result;
}
ALIAS(ftruncate64, ftruncate);

// The real disk need not sync. Other threads write meanwhile, and that is not covered.
int fsync(int fd) {
    char path[PATH_MAX];
    if (!locate(fd, path) || !fnmatch(ignored, path, 0)) return 0;
    pthread_mutex_lock(&lock);
    long covered = records;
    pthread_mutex_unlock(&lock);
    usleep(covered % 8 * 100);
    begin("sync", path, 0);
    // It may have been renamed or removed since.
    return end(locate(fd, path) ? 0 : -1, "sync", path, fd, covered, "", 0), 0;
}
ALIAS(fdatasync, fsync);

static int give_name(const char *kind, long call, int from, const char *old, int to, const char *new, int flags) {
    char path[PATH_MAX], target[PATH_MAX];
    int counts = locate_at(from, old, path) && locate_at(to, new, target);
    if (counts) begin(kind, path, 0);
    int result = syscall(call, from, old, to, new, flags);
    return counts ? end(result, kind, path, -1, 0, target, strlen(target)) : result;
}

int rename(const char *old, const char *new) {
    return give_name("rename", SYS_renameat2, AT_FDCWD, old, AT_FDCWD, new, 0);
}

int linkat(int from, const char *old, int to, const char *new, int flags) {
    return give_name("link", SYS_linkat, from, old, to, new, flags);
}

int link(const char *old, const char *new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }

static int edit_folder(const char *kind, long call, int folder, const char *name, int argument) {
    char path[PATH_MAX];
    int counts = locate_at(folder, name, path);
    if (counts) begin(kind, path, 0);
    int result = syscall(call, folder, name, argument);
    return counts ? end(result, kind, path, -1, 0, "", 0) : result;
}

int mkdir(const char *name, mode_t mode) { return edit_folder("mkdir", SYS_mkdirat, AT_FDCWD, name, mode); }

int unlinkat(int folder, const char *name, int flags) {
    return edit_folder("remove", SYS_unlinkat, folder, name, flags);
}

int unlink(const char *name) { return edit_folder("remove", SYS_unlinkat, AT_FDCWD, name, 0); }

int rmdir(const char *name) { return edit_folder("remove", SYS_unlinkat, AT_FDCWD, name, AT_REMOVEDIR); }

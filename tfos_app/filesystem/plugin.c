/* TensorFlow's file system interface, passed on to a helper process over Unix sockets.
 *
 * TensorFlow calls a file system from its own threads, sometimes while another holds Python's lock,
 * and even after Python has ended. So no Python runs in this process. The invariants:
 *
 * - The helper starts with the first call, and ends once `control` and all files have closed.
 * - Each open file, and each other call, has a socket of its own, which reaches the helper through
 *   `control`, together with the stores' settings.
 * - On such a socket a request and its reply take turns. Each is a Header and then its bytes.
 * - A file that is read also has a window: memory that both map, and that the helper writes only
 *   while a read awaits its reply. It puts up to a megabyte there, which later reads take too.
 * - Nothing here has a timer, since the helper puts a deadline on every call to a store.
 *
 * It is handed the one function of TensorFlow that it calls, so it links to no release of it.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* server.py has the same names in the same order. */
enum {
    OPEN_TO_READ, OPEN_TO_WRITE, OPEN_TO_APPEND, READ, APPEND, TELL, FLUSH, CLOSE,
    STAT, CHILDREN, GLOB, MAKE_DIR, MAKE_DIRS, DELETE_FILE, DELETE_DIR, DELETE_TREE, RENAME, COPY,
    SETTLE,
};
/* TensorFlow's codes. */
enum { OK = 0, RESOURCE_EXHAUSTED = 8, FAILED_PRECONDITION = 9, OUT_OF_RANGE = 11, INTERNAL = 13 };
enum { LARGEST_APPEND = 4 << 20, WINDOW_BYTES = 1 << 20 };

typedef struct {
    int64_t code; /* the operation, or in a reply the status */
    int64_t first, second;
    int64_t bytes;
} Header;

typedef struct {
    int socket;
    pid_t process; /* a fork must not speak on its parent's socket */
    char *path;
    pthread_mutex_t lock;
    char *window;
    uint64_t start, end; /* the part of the file that the window holds */
} File;

typedef struct { File *file; } Handle;
typedef struct { int64_t length, mtime_nsec; bool is_directory; } Statistics;
typedef void Status;

static void (*set_status)(Status *, int, const char *);
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static char **schemes, **command, *settings;
static size_t settings_bytes;
static int control = -1;
static pid_t helper, owner;
static _Atomic int open_writers;
static _Atomic bool has_lost_writes;

static const char LOST[] = "tfos-app's storage helper has ended, or could not start. Its output "
                           "above says why; a memory limit is the usual cause.";

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void report(Status *status, int code, const char *text) {
    if (status) set_status(status, code, text);
}

static bool send_all(int socket, const void *data, size_t bytes) {
    for (const char *at = data; bytes;) {
        ssize_t done = send(socket, at, bytes, MSG_NOSIGNAL);
        if (done < 0 && errno != EINTR) return false;
        if (done > 0) at += done, bytes -= (size_t)done;
    }
    return true;
}

static bool receive_all(int socket, void *data, size_t bytes) {
    for (char *at = data; bytes;) {
        ssize_t done = recv(socket, at, bytes, MSG_WAITALL);
        if (done == 0 || (done < 0 && errno != EINTR)) return false;
        if (done > 0) at += done, bytes -= (size_t)done;
    }
    return true;
}

static bool start_helper(void) {
    int ends[2];
    if (control >= 0) {
        has_lost_writes |= open_writers > 0;
        close(control);
        control = -1;
    }
    if (helper) waitpid(helper, NULL, WNOHANG);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return false;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    bool has_started = !posix_spawn(&helper, command[0], &actions, NULL, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (has_started) control = ends[0], owner = getpid();
    else close(ends[0]);
    return has_started;
}

/* `window` is -1 if there is none. */
static bool hand_over(int socket, int window) {
    int descriptors[] = {socket, window};
    size_t bytes = window < 0 ? sizeof(int) : sizeof descriptors;
    union { struct cmsghdr header; char space[CMSG_SPACE(sizeof descriptors)]; } rights = {0};
    struct iovec body = {settings, settings_bytes};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    message.msg_control = &rights;
    message.msg_controllen = CMSG_SPACE(bytes);
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    rights.header.cmsg_len = CMSG_LEN(bytes);
    memcpy(CMSG_DATA(&rights.header), descriptors, bytes);
    return control >= 0 && TEMP_FAILURE_RETRY(sendmsg(control, &message, MSG_NOSIGNAL)) >= 0;
}

/* A socket to the helper, or -1, on which the first request then fails. */
static int connect_helper(int window) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return -1;
    pthread_mutex_lock(&starting);
    bool is_there = hand_over(ends[1], window) || (start_helper() && hand_over(ends[1], window));
    pthread_mutex_unlock(&starting);
    close(ends[1]);
    if (!is_there) close(ends[0]);
    return is_there ? ends[0] : -1;
}

/* The bytes that follow a reply, with a NUL after them, or null. */
static char *content_of(int socket, const Header *reply) {
    char *text = calloc((size_t)reply->bytes + 1, 1);
    if (text && receive_all(socket, text, (size_t)reply->bytes)) return text;
    free(text);
    return NULL;
}

/* After a half-taken message, nothing more on the socket can be trusted. */
static bool lose(int socket, Status *status) {
    shutdown(socket, SHUT_RDWR);
    report(status, INTERNAL, LOST);
    return false;
}

/* The reply replaces `header`. After a success, its bytes are left on the socket. */
static bool ask(int socket, Header *header, const void *data, Status *status) {
    if (!(send_all(socket, header, sizeof *header) &&
          send_all(socket, data, (size_t)header->bytes) &&
          receive_all(socket, header, sizeof *header)))
        return lose(socket, status);
    char *text = header->code == OK ? NULL : content_of(socket, header);
    if (header->code != OK && !text) return lose(socket, status);
    report(status, (int)header->code, text ? text : "");
    free(text);
    return header->code == OK;
}

static bool ask_once(Header *header, const char *path, char **content, Status *status) {
    int socket = connect_helper(-1);
    if (!header->bytes) header->bytes = (int64_t)strlen(path);
    bool is_ok = ask(socket, header, path, status);
    if (is_ok && content && !(*content = content_of(socket, header))) is_ok = lose(socket, status);
    close(socket);
    return is_ok;
}

static bool ask_writer(const Handle *handle, Header *header, const void *data, Status *status) {
    File *file = handle->file;
    if (file->process != getpid()) {
        report(status, FAILED_PRECONDITION, "Only the process that opened a file can write to it.");
        return false;
    }
    pthread_mutex_lock(&file->lock);
    bool is_ok = ask(file->socket, header, data, status);
    pthread_mutex_unlock(&file->lock);
    return is_ok;
}

/* Its descriptor, or -1. */
static int make_window(File *file) {
    int window = memfd_create("tfos-window", MFD_CLOEXEC);
    bool is_sized = window >= 0 && !ftruncate(window, WINDOW_BYTES);
    void *memory = is_sized ? mmap(NULL, WINDOW_BYTES, PROT_READ, MAP_SHARED, window, 0) : MAP_FAILED;
    if (memory == MAP_FAILED) return close(window), -1;
    file->window = memory;
    return window;
}

static void disconnect(File *file) {
    close(file->socket);
    if (file->window) munmap(file->window, WINDOW_BYTES);
}

static bool connect_file(int operation, char *path, File *file, Status *status) {
    *file = (File){-1, getpid(), path, PTHREAD_MUTEX_INITIALIZER, NULL, 0, 0};
    int window = operation == OPEN_TO_READ ? make_window(file) : -1;
    if (operation == OPEN_TO_READ && window < 0) {
        report(status, RESOURCE_EXHAUSTED, "Too many files are open, or memory has run out.");
        return false;
    }
    file->socket = connect_helper(window);
    if (window >= 0) close(window);
    Header header = {.code = operation, .bytes = (int64_t)strlen(path)};
    return ask(file->socket, &header, path, status) || (shutdown(file->socket, SHUT_RDWR), false);
}

static void release(Handle *handle) {
    disconnect(handle->file);
    free(handle->file->path);
    free(handle->file);
}

static void open_file(int operation, const char *path, Handle *handle, Status *status) {
    char *copy = strdup(path);
    if (!(handle->file = malloc(sizeof(File))) || !copy) abort();
    if (!connect_file(operation, copy, handle->file, status)) release(handle);
    else if (operation != OPEN_TO_READ) open_writers++;
}

/* Has the window hold the byte at `offset`, unless the file ends before it. */
static bool move_to(File *file, uint64_t offset, Status *status) {
    if (file->start <= offset && offset < file->end) return true;
    Header header = {.code = READ, .first = (int64_t)offset};
    file->start = file->end = offset;
    if (!ask(file->socket, &header, NULL, status)) return false;
    file->end += least((uint64_t)header.first, WINDOW_BYTES);
    return true;
}

static int64_t read_at(const Handle *handle, uint64_t offset, size_t count, char *buffer,
                       Status *status) {
    File *file = handle->file;
    size_t done = 0;
    bool is_ok = true;
    if (file->process != getpid()) {
        disconnect(file);
        is_ok = connect_file(OPEN_TO_READ, file->path, file, status);
    }
    pthread_mutex_lock(&file->lock);
    while (is_ok && done < count && (is_ok = move_to(file, offset + done, status))) {
        uint64_t part = least(file->end - (offset + done), count - done);
        if (!part) break;
        memcpy(buffer + done, file->window + (offset + done - file->start), part);
        done += part;
    }
    pthread_mutex_unlock(&file->lock);
    if (!is_ok) return -1;
    report(status, done < count ? OUT_OF_RANGE : OK, done < count ? "The file has ended" : "");
    return (int64_t)done;
}

static void append(const Handle *handle, const char *data, size_t count, Status *status) {
    size_t done = 0, part;
    do {
        part = least(count - done, LARGEST_APPEND);
        Header header = {.code = APPEND, .bytes = (int64_t)part};
        if (!ask_writer(handle, &header, data + done, status)) return;
    } while ((done += part) < count);
}

static int64_t tell(const Handle *handle, Status *status) {
    Header header = {.code = TELL};
    return ask_writer(handle, &header, NULL, status) ? header.first : -1;
}

static void flush(const Handle *handle, Status *status) {
    ask_writer(handle, &(Header){.code = FLUSH}, NULL, status);
}

/* `first` says that nobody will hear of a failure. */
static void close_writer(const Handle *handle, Status *status) {
    ask_writer(handle, &(Header){.code = CLOSE, .first = !status}, NULL, status);
}

/* As on a disk, a file that is dropped without being closed keeps what was written. */
static void release_writer(Handle *handle) {
    close_writer(handle, NULL);
    open_writers--;
    release(handle);
}

#define OPENING(name, operation)                                                     \
    static void name(const void *system, const char *path, Handle *file, Status *status) { \
        (void)system;                                                                \
        open_file(operation, path, file, status);                                    \
    }
OPENING(open_to_read, OPEN_TO_READ)
OPENING(open_to_write, OPEN_TO_WRITE)
OPENING(open_to_append, OPEN_TO_APPEND)

#define ON_A_PATH(name, operation)                                         \
    static void name(const void *system, const char *path, Status *status) { \
        (void)system;                                                      \
        ask_once(&(Header){.code = operation}, path, NULL, status);        \
    }
ON_A_PATH(make_dir, MAKE_DIR)
ON_A_PATH(make_dirs, MAKE_DIRS)
ON_A_PATH(delete_file, DELETE_FILE)
ON_A_PATH(delete_dir, DELETE_DIR)
ON_A_PATH(path_exists, STAT)

static void delete_tree(const void *system, const char *path, uint64_t *files, uint64_t *folders,
                        Status *status) {
    (void)system;
    *files = 0;
    *folders = !ask_once(&(Header){.code = DELETE_TREE}, path, NULL, status);
}

static void ask_of_two(int operation, const char *from, const char *to, Status *status) {
    size_t first = strlen(from) + 1, second = strlen(to);
    char *both = malloc(first + second);
    if (!both) return report(status, INTERNAL, "out of memory");
    memcpy(both, from, first);
    memcpy(both + first, to, second);
    ask_once(&(Header){.code = operation, .bytes = (int64_t)(first + second)}, both, NULL, status);
    free(both);
}

static void rename_path(const void *system, const char *from, const char *to, Status *status) {
    (void)system;
    ask_of_two(RENAME, from, to, status);
}

static void copy_file(const void *system, const char *from, const char *to, Status *status) {
    (void)system;
    ask_of_two(COPY, from, to, status);
}

static void stat_path(const void *system, const char *path, Statistics *found, Status *status) {
    (void)system;
    Header header = {.code = STAT};
    if (!ask_once(&header, path, NULL, status)) return;
    /* A folder has a negative length. */
    *found = (Statistics){header.first < 0 ? 0 : header.first, header.second, header.first < 0};
}

/* The reply has `first` names, each with a NUL after it. */
static int names(int operation, const char *path, char ***entries, Status *status) {
    Header header = {.code = operation};
    char *text = NULL;
    int count = ask_once(&header, path, &text, status) ? (int)header.first : -1;
    if (count >= 0 && !(*entries = calloc((size_t)count + 1, sizeof(char *)))) abort();
    const char *name = text;
    for (int n = 0; n < count; n++, name += strlen(name) + 1)
        if (!((*entries)[n] = strdup(name))) abort();
    free(text);
    return count;
}

static int children(const void *system, const char *path, char ***entries, Status *status) {
    (void)system;
    return names(CHILDREN, path, entries, status);
}

static int matching(const void *system, const char *pattern, char ***entries, Status *status) {
    (void)system;
    return names(GLOB, pattern, entries, status);
}

/* By default TensorFlow would drop the scheme and the host. */
static char *whole_name(const void *system, const char *uri) {
    (void)system;
    return strdup(uri);
}

static void begin(void *system, Status *status) {
    (void)system;
    report(status, OK, "");
}

static void end(void *system) { (void)system; }

/* Stores what open files hold so far. Null, or else what went wrong, which the caller frees. */
char *tfos_settle(void) {
    char *problem = NULL;
    if (control < 0 || owner != getpid()) return NULL;
    bool is_answered = ask_once(&(Header){.code = SETTLE}, "", &problem, NULL);
    if (problem && *problem) return problem;
    free(problem);
    return has_lost_writes || (!is_answered && open_writers) ? strdup(LOST) : NULL;
}

static void settle_at_exit(void) { free(tfos_settle()); }

static void before_fork(void) { pthread_mutex_lock(&starting); }
static void after_fork(void) { pthread_mutex_unlock(&starting); }

/* The caller keeps all of these alive. Both lists end with a null. */
void tfos_configure(void *status_setter, char **own_schemes, char **helper_command, char *pickled,
                    size_t bytes) {
    pthread_mutex_lock(&starting);
    set_status = (void (*)(Status *, int, const char *))status_setter;
    schemes = own_schemes, command = helper_command, settings = pickled, settings_bytes = bytes;
    /* The next helper gets this process's variables as they are now. */
    if (control >= 0 && !open_writers) close(control), control = -1;
    pthread_mutex_unlock(&starting);
}

/* The tables of filesystem_interface.h, at ABI 0 and API 0. TensorFlow fills a gap by itself. */
typedef void (*Entry)(void);
static const Entry READER[] = {(Entry)release, (Entry)read_at};
static const Entry WRITER[] = {
    (Entry)release_writer, (Entry)append, (Entry)tell, (Entry)flush, (Entry)flush,
    (Entry)close_writer,
};
static const Entry SYSTEM[27] = {
    (Entry)begin, (Entry)end, (Entry)open_to_read, (Entry)open_to_write, (Entry)open_to_append,
    NULL /* a mapped file */, (Entry)make_dir, (Entry)make_dirs, (Entry)delete_file,
    (Entry)delete_dir, (Entry)delete_tree, (Entry)rename_path, (Entry)copy_file, (Entry)path_exists,
    NULL /* paths_exist */, (Entry)stat_path, NULL /* is_directory */, NULL /* get_file_size */,
    (Entry)whole_name, (Entry)children, (Entry)matching,
};

typedef struct { int abi, api; size_t bytes; void *entries; } Table;
typedef struct { char *scheme; Table system, reader, writer, region; } Scheme;
typedef struct {
    size_t count;
    Scheme *schemes;
    void *(*allocate)(size_t);
    void (*free)(void *);
} Plugin;

/* TensorFlow frees what it is given. */
static Table table_of(const Entry *entries, size_t bytes) {
    void *copy = malloc(bytes);
    if (!copy) abort();
    return (Table){0, 0, bytes, memcpy(copy, entries, bytes)};
}

void TF_InitPlugin(Plugin *plugin) {
    size_t count = 0;
    while (schemes[count]) count++;
    *plugin = (Plugin){count, calloc(count + 1, sizeof(Scheme)), malloc, free};
    if (!plugin->schemes) abort();
    for (size_t n = 0; n < count; n++)
        plugin->schemes[n] = (Scheme){
            .scheme = strdup(schemes[n]),
            .system = table_of(SYSTEM, sizeof SYSTEM),
            .reader = table_of(READER, sizeof READER),
            .writer = table_of(WRITER, sizeof WRITER),
        };
    pthread_atfork(before_fork, after_fork, after_fork);
    atexit(settle_at_exit);
}

/* Stands in for libcuda.so.1, with one device. It refuses what would disturb a CUDA graph capture.
 *
 * Device addresses carry a tag that faults on the host, and a copy happens only when an event after it is
 * waited for, so code that skips the staging or the wait gets wrong bytes. After `start_copy_engines`,
 * copies run in the background, as a card's do.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_READY = 600, CAPTURE = 900 };
enum { RELAXED = 2, NON_BLOCKING = 1, BLOCKING_SYNC = 1, STREAMS = 2, QUEUE = 1 << 16 };
#define TAG (1ull << 56)
#define REQUIRE(condition, error) if (!(condition)) return error
#define REQUIRE_CONTEXT calls_without_gil += !PyGILState_Check(); REQUIRE(depth > 0, INVALID_CONTEXT); REQUIRE(mode == RELAXED, CAPTURE)

typedef struct { uint64_t start; size_t size; } Block;
typedef struct { void *to; const void *from; size_t size; } Copy;
typedef struct { Copy queue[QUEUE]; _Atomic uint64_t queued, done; pthread_mutex_t copying; } Stream;
typedef struct { Stream *stream; uint64_t after; } Event;

int PyGILState_Check(void);

static int initialised, context, stream_count, allocations, pinned_allocations, has_engines;
static _Atomic int calls_without_gil;
static Stream streams[STREAMS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t copy_queued = PTHREAD_COND_INITIALIZER, copy_done = PTHREAD_COND_INITIALIZER;
static Block device[16], pinned;
static __thread int depth, mode;

static int holds(Block block, uint64_t address, size_t size) {
    return block.start <= address && address + size <= block.start + block.size;
}

static Block *find(uint64_t address, size_t size) {
    for (int i = 0; i < allocations; i++)
        if (holds(device[i], address, size)) return &device[i];
    return NULL;
}

static void copy_until(Stream *stream, uint64_t count) {
    pthread_mutex_lock(&stream->copying);
    for (; stream->done < count; stream->done++) {
        Copy copy = stream->queue[stream->done % QUEUE];
        memcpy(copy.to, copy.from, copy.size);
    }
    pthread_mutex_unlock(&stream->copying);
}

static void *copy_engine(void *own) {
    Stream *stream = own;
    for (;;) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&copy_done);
        while (stream->done == stream->queued) pthread_cond_wait(&copy_queued, &lock);
        pthread_mutex_unlock(&lock);
        copy_until(stream, stream->done + 1);
    }
}

/* For tests and benchmarks. */
void start_copy_engines(void) {
    pthread_t thread;
    for (; has_engines < STREAMS; has_engines++) pthread_create(&thread, NULL, copy_engine, &streams[has_engines]);
}
int count_queued_copies(void) {
    int count = 0;
    for (int i = 0; i < STREAMS; i++) count += streams[i].queued - streams[i].done;
    return count;
}
int count_calls_without_gil(void) { return calls_without_gil; }
uint64_t allocate(void *backing, size_t size) {
    device[allocations] = (Block){(uint64_t)backing | TAG, size};
    return device[allocations++].start;
}
int thread_is_as_it_was(void) { return depth == 0 && mode == 0; }
int count_pinned_allocations(void) { return pinned_allocations; }

int cuInit(unsigned flags) { initialised = 1; return flags ? INVALID_VALUE : OK; }

int cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_DEVICE ? "CUDA_ERROR_INVALID_DEVICE" : error == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuDeviceGet(int *handle, int ordinal) {
    REQUIRE(initialised, NOT_INITIALIZED);
    *handle = 7;
    return ordinal ? INVALID_DEVICE : OK;
}

int cuDevicePrimaryCtxRetain(void **out, int handle) { *out = &context; return handle == 7 ? OK : INVALID_DEVICE; }
int cuCtxPushCurrent_v2(void *pushed) { REQUIRE(pushed == &context, INVALID_CONTEXT); depth++; return OK; }
int cuCtxPopCurrent_v2(void **out) { REQUIRE(depth > 0, INVALID_CONTEXT); depth--; *out = &context; return OK; }
int cuThreadExchangeStreamCaptureMode(int *other) { int old = mode; mode = *other; *other = old; return OK; }

int cuStreamCreate(void **out, unsigned flags) {
    REQUIRE_CONTEXT;
    REQUIRE(stream_count < STREAMS, INVALID_VALUE);
    *out = &streams[stream_count++];
    return flags == NON_BLOCKING ? OK : CAPTURE;
}

int cuMemHostAlloc(void **out, size_t size, unsigned flags) {
    REQUIRE_CONTEXT;
    pinned = (Block){(uint64_t)(*out = malloc(size)), size};
    pinned_allocations++;
    return OK;
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *size, uint64_t address) {
    REQUIRE_CONTEXT;
    Block *block = find(address, 1);
    REQUIRE(block, INVALID_VALUE);
    *base = block->start;
    *size = block->size;
    return OK;
}

static int enqueue(uint64_t on_device, void *on_host, size_t size, Stream *stream, int download) {
    REQUIRE_CONTEXT;
    REQUIRE(stream >= streams && stream < streams + stream_count, CAPTURE);
    REQUIRE(find(on_device, size) && holds(pinned, (uint64_t)on_host, size), INVALID_VALUE);
    void *backing = (void *)(on_device & ~TAG);
    pthread_mutex_lock(&lock);
    if (stream->queued - stream->done == QUEUE) copy_until(stream, stream->done + 1);
    stream->queue[stream->queued % QUEUE] = download ? (Copy){on_host, backing, size} : (Copy){backing, on_host, size};
    stream->queued++;
    pthread_cond_broadcast(&copy_queued);
    pthread_mutex_unlock(&lock);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, void *used) { return enqueue(from, to, size, used, 1); }
int cuMemcpyHtoDAsync_v2(uint64_t to, void *from, size_t size, void *used) { return enqueue(to, from, size, used, 0); }

int cuEventCreate(Event **out, unsigned flags) {
    REQUIRE_CONTEXT;
    REQUIRE(flags & BLOCKING_SYNC, INVALID_VALUE); /* Or a wait would spin on a core. */
    *(*out = malloc(sizeof(Event))) = (Event){streams, 0};
    return OK;
}

int cuEventRecord(Event *event, Stream *stream) {
    REQUIRE_CONTEXT;
    REQUIRE(stream >= streams && stream < streams + stream_count, CAPTURE);
    *event = (Event){stream, stream->queued};
    return OK;
}

int cuEventQuery(Event *event) {
    REQUIRE_CONTEXT;
    return event->stream->done < event->after ? NOT_READY : OK;
}

int cuEventSynchronize(Event *event) {
    REQUIRE_CONTEXT;
    if (!has_engines) copy_until(event->stream, event->after);
    pthread_mutex_lock(&lock);
    while (event->stream->done < event->after) pthread_cond_wait(&copy_done, &lock);
    pthread_mutex_unlock(&lock);
    return OK;
}

/* Stands in for libcuda.so.1, with one device. It refuses what would disturb a CUDA graph capture.
 *
 * Device addresses carry a tag that faults on the host, and a copy happens only when its stream is
 * synchronised, so code that skips the staging or the wait gets wrong bytes.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, CAPTURE = 900 };
enum { RELAXED = 2, NON_BLOCKING = 1 };
#define TAG (1ull << 56)
#define REQUIRE(condition, error) if (!(condition)) return error
#define REQUIRE_CONTEXT REQUIRE(depth > 0, INVALID_CONTEXT); REQUIRE(mode == RELAXED, CAPTURE)

typedef struct { uint64_t start; size_t size; } Block;

static int initialised, context, stream, allocations, pinned_allocations;
static Block device[16], pinned;
static __thread int depth, mode;
static __thread struct { void *to; const void *from; size_t size; } queued;

static int holds(Block block, uint64_t address, size_t size) {
    return block.start <= address && address + size <= block.start + block.size;
}

static Block *find(uint64_t address, size_t size) {
    for (int i = 0; i < allocations; i++)
        if (holds(device[i], address, size)) return &device[i];
    return NULL;
}

/* For the test. */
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
    *out = &stream;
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

static int enqueue(uint64_t on_device, void *on_host, size_t size, void *used, int download) {
    REQUIRE_CONTEXT;
    REQUIRE(used == &stream, CAPTURE);
    REQUIRE(find(on_device, size) && holds(pinned, (uint64_t)on_host, size), INVALID_VALUE);
    void *backing = (void *)(on_device & ~TAG);
    queued.to = download ? on_host : backing;
    queued.from = download ? backing : on_host;
    queued.size = size;
    return OK;
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, void *used) { return enqueue(from, to, size, used, 1); }
int cuMemcpyHtoDAsync_v2(uint64_t to, void *from, size_t size, void *used) { return enqueue(to, from, size, used, 0); }

int cuStreamSynchronize(void *used) {
    REQUIRE_CONTEXT;
    REQUIRE(used == &stream, CAPTURE);
    memcpy(queued.to, queued.from, queued.size);
    queued.size = 0;
    return OK;
}

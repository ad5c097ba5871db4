// A CUDA runtime whose device memory is host memory. A side stream's copy to the host is held back until somebody waits
// for it, and its target holds rubbish until then, so that a missing wait shows as wrong values.
#include <cuda_runtime_api.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define OK return cudaSuccess
#define LOCKED(statements) do { pthread_mutex_lock(&lock); statements; pthread_mutex_unlock(&lock); } while (0)

typedef struct { void *to; const void *from; size_t size; cudaStream_t stream; long time; } Copy;
typedef struct { cudaStream_t stream; long time; } Event;
typedef struct { char *start; size_t size; } Block;

size_t memory_limit = (size_t)2 << 30;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t memory_used;
static Copy held[1 << 16];
static Block pinned[1 << 14];
static int held_count, pinned_count;
static long now;
static __thread int current_device;
static __thread cudaError_t last_error;

// Whether the stream (or with NULL, any) has copies from up to that time. They are made if `finish` is set.
static int pending(const cudaStream_t *stream, long time, int finish) {
  int kept = 0, found = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < held_count; i++) {
    Copy copy = held[i];
    int due = !stream || (copy.stream == *stream && copy.time <= time);
    found |= due;
    if (due && finish) memcpy(copy.to, copy.from, copy.size);
    else held[kept++] = copy;
  }
  held_count = kept;
  pthread_mutex_unlock(&lock);
  return found;
}

// Copies

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  // The default stream keeps its order, so only a side stream's copy can see later writes.
  if (kind != cudaMemcpyDeviceToHost || !stream) { memmove(to, from, size); OK; }
  memset(to, 0xff, size);
  LOCKED(held[held_count++] = ((Copy){to, from, size, stream, ++now}));
  OK;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) { memmove(to, from, size); OK; }
cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream) {
  memmove(to, from, size);
  OK;
}
cudaError_t cudaMemsetAsync(void *start, int value, size_t size, cudaStream_t stream) { memset(start, value, size); OK; }

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { *stream = malloc(1); OK; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { pending(&stream, now, 1); OK; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return pending(&stream, now, 0) ? cudaErrorNotReady : cudaSuccess; }
cudaError_t cudaDeviceSynchronize(void) { pending(NULL, now, 1); OK; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = calloc(1, sizeof(Event)); OK; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); OK; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { *(Event *)event = (Event){stream, now}; OK; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { pending(&((Event *)event)->stream, ((Event *)event)->time, 1); OK; }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return pending(&((Event *)event)->stream, ((Event *)event)->time, 0) ? cudaErrorNotReady : cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return cudaEventSynchronize(event); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { *status = cudaStreamCaptureStatusNone; OK; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
    cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { OK; }

// Memory

cudaError_t cudaMalloc(void **start, size_t size) {
  if (memory_used + size > memory_limit || posix_memalign(start, 512, size)) return last_error = cudaErrorMemoryAllocation;
  LOCKED(memory_used += malloc_usable_size(*start));
  OK;
}
cudaError_t cudaFree(void *start) {
  cudaDeviceSynchronize();
  LOCKED(memory_used -= malloc_usable_size(start));
  free(start);
  OK;
}
cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *total = memory_limit;
  *available = memory_used < memory_limit ? memory_limit - memory_used : 0;
  OK;
}
cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
  if (posix_memalign(start, 512, size)) return cudaErrorMemoryAllocation;
  LOCKED(pinned[pinned_count++] = ((Block){*start, size}));
  OK;
}
cudaError_t cudaFreeHost(void *start) {
  LOCKED(for (int i = 0; i < pinned_count; i++) if (pinned[i].start == start) pinned[i] = pinned[--pinned_count]);
  free(start);
  OK;
}
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  const char *address = pointer;
  memset(attributes, 0, sizeof *attributes);
  pthread_mutex_lock(&lock);
  for (int i = 0; i < pinned_count; i++)
    if (address >= pinned[i].start && address < pinned[i].start + pinned[i].size) attributes->type = cudaMemoryTypeHost;
  pthread_mutex_unlock(&lock);
  OK;
}

// Devices

cudaError_t cudaGetDeviceCount(int *count) { *count = 2; OK; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; OK; }
cudaError_t cudaSetDevice(int device) { current_device = device; OK; }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){.name = "Simulated GPU", .major = 8, .totalGlobalMem = memory_limit,
                                        .multiProcessorCount = 108, .warpSize = 32, .maxThreadsPerBlock = 1024};
  OK;
}
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; OK; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) { *value = 0; OK; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = 0; OK; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) { *lowest = 0; *highest = -3; OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = &lock; return 0; }

// Errors. A kernel that kernels.py has not replaced ends here.

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
  return last_error = cudaErrorNotSupported;
}
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

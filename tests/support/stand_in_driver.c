// A libcuda.so.1 that runs nothing. It poses as an H100, records what it is asked, and can refuse a launch.
#include <stdint.h>

#define EXPECTED_FUNCTION ((void *)0xf00)
#define PRIMARY_CONTEXT ((void *)0xc0)
#define MOST 64

struct config { unsigned grid[3], block[3], smem; void *stream, *attributes; unsigned attribute_count; };

// Rows of 64-bit words, which `on_stand_in_driver.py` reads and clears.
uint64_t launches[MOST][5];     // CTAs, threads, shared memory, stream, context
uint64_t descriptors[MOST][6];  // address, then up to five sizes from the innermost on
int launch_count, descriptor_count, modules_loaded;
int refusal;                    // The CUresult of the next launch.
static __thread void *context;

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
  *value = attribute == MAJOR ? 9 : attribute == MINOR ? 0 : attribute == MULTIPROCESSORS ? 132 : 232448;
  return 0;
}

int cuDevicePrimaryCtxRetain(void **primary, int device) { *primary = PRIMARY_CONTEXT; return 0; }
int cuCtxGetCurrent(void **current) { *current = context; return 0; }
int cuCtxSetCurrent(void *current) { context = current; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return context ? 0 : 201; }

int cuModuleLoadData(void **module, void *image) {
  __atomic_add_fetch(&modules_loaded, 1, __ATOMIC_RELAXED);
  *module = (void *)0xa0;
  return context ? 0 : 201;
}

int cuModuleUnload(void *module) { return 0; }
int cuModuleGetFunction(void **function, void *module, char *name) { *function = EXPECTED_FUNCTION; return 0; }
int cuModuleGetGlobal_v2(void *address, void *size, void *module, char *name) { return 500; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return 0; }

int cuGetErrorName(int error, const char **name) {
  *name = error == 701 ? "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuGetErrorString(int error, const char **meaning) { *meaning = "refused by the stand-in"; return 0; }

int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *address, uint64_t *sizes) {
  uint64_t *row = descriptors[descriptor_count++ % MOST];
  row[0] = (uint64_t)address;
  for (unsigned axis = 0; axis < 5; axis++) row[1 + axis] = axis < rank ? sizes[axis] : 0;
  return context ? 0 : 201;
}

int cuLaunchKernelEx(struct config *config, void *function, void **parameters, void **extras) {
  int status = refusal;
  refusal = 0;
  if (status) return status;
  if (function != EXPECTED_FUNCTION || !parameters || !parameters[0] || extras || config->attribute_count) return 1;
  uint64_t *row = launches[launch_count++ % MOST];
  row[0] = (uint64_t)config->grid[0] * config->grid[1] * config->grid[2];
  row[1] = (uint64_t)config->block[0] * config->block[1] * config->block[2];
  row[2] = config->smem;
  row[3] = (uint64_t)config->stream;
  row[4] = (uint64_t)context;
  return 0;
}

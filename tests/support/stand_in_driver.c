// A libcuda.so.1 that runs nothing. It poses as an H100, records what it is asked, and can refuse a launch.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#define EXPECTED_FUNCTION ((void *)0xf00)
#define PRIMARY_CONTEXT ((void *)0xc0)
#define MOST 64

struct attribute { int id, padding, value; };
struct config { unsigned grid[3], block[3], smem; void *stream; struct attribute *attributes; unsigned attribute_count; };

// Rows of 64-bit words, which `on_stand_in_driver.py` reads and clears.
uint64_t launches[MOST][6];     // CTAs, threads, shared memory, stream, context, whether it overlaps
uint64_t descriptors[MOST][6];  // address, then up to five sizes from the innermost on
int launch_count, descriptor_count, modules_loaded;
int refusal;                    // The CUresult of the next launch.
int parameter_bytes[256];       // A test sets these, up to a 0, to have the next launch's parameters copied
char parameters[4096];          // to here.
char last_image[1 << 20];       // The latest cubin, up to its table of sections.
static __thread void *context;
static __thread int capture_mode;

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
  int before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}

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
  uint64_t sections = *(uint64_t *)(image + 40);
  memcpy(last_image, image, sections < sizeof last_image ? sections : sizeof last_image);
  return memcmp(image, "\177ELF", 4) ? 200 : context ? 0 : 201;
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

// Applies the driver's rules. In place of a descriptor it writes its arguments.
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, void *address, uint64_t *sizes, uint64_t *strides,
                           unsigned *box, unsigned *steps, int interleave, int swizzle, int promotion, int fill) {
  if ((uint64_t)map % 64 || (uint64_t)address % 16 || rank < 1 || rank > 5) return 1;
  uint64_t *row = descriptors[descriptor_count++ % MOST];
  memset(map, 0xff, 128);
  map[0] = row[0] = (uint64_t)address;
  map[1] = type | rank << 8 | interleave << 12 | swizzle << 16 | promotion << 20 | fill << 24;
  memset(row + 1, 0, 5 * sizeof *row);
  for (unsigned axis = 0; axis < rank; axis++) {
    if (sizes[axis] - 1 >= 1ul << 32 || box[axis] - 1 >= 256 || steps[axis] != 1) return 1;
    if (axis && (strides[axis - 1] % 16 || strides[axis - 1] >> 40)) return 1;
    row[1 + axis] = sizes[axis];
    map[2 + axis] = sizes[axis] << 16 | box[axis];
    map[7 + axis] = axis ? strides[axis - 1] : 0;
  }
  return context ? 0 : 201;
}

int cuLaunchKernelEx(struct config *config, void *function, void **pointers, void **extras) {
  int status = refusal;
  refusal = 0;
  if (status) return status;
  if (function != EXPECTED_FUNCTION || !pointers || !pointers[0] || extras || config->attribute_count > 1) return 1;
  if (config->attribute_count && config->attributes->id != 6) return 1;  // Programmatic stream serialization.
  uint64_t *row = launches[launch_count++ % MOST];
  row[0] = (uint64_t)config->grid[0] * config->grid[1] * config->grid[2];
  row[1] = (uint64_t)config->block[0] * config->block[1] * config->block[2];
  row[2] = config->smem;
  row[3] = (uint64_t)config->stream;
  row[4] = (uint64_t)context;
  row[5] = config->attribute_count && config->attributes->value;
  for (int i = 0, at = 0; parameter_bytes[i]; at += parameter_bytes[i++]) memcpy(parameters + at, pointers[i], parameter_bytes[i]);
  parameter_bytes[0] = 0;
  return 0;
}

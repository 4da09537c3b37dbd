// Runs the engine where Python cannot: under a sanitizer, an emulator or Wine. Usage: driver LIBRARY
//
// The file `job` is a list of named records: the config's settings, the tensors, and the fields of the batch. For each
// variant that the CPU supports, the driver prints its name, and appends its vectors and states to the file `results`.
#include <stdio.h>
#include <stdlib.h>

#include "interface.h"

using namespace grt::engine;

extern "C" {
const char* grt_get_variant_name(int64_t);
Weights* grt_read_weights(const Checkpoint*);
void grt_destroy_weights(Weights*);
Model* grt_create_model(const Weights*, int64_t, int64_t);
void grt_destroy_model(Model*);
int64_t grt_encode(const Model*, int64_t, const Batch*);
}

#ifdef _WIN32
#include <windows.h>
#define CALL(name) reinterpret_cast<decltype(&name)>(GetProcAddress(LoadLibraryA(arguments[1]), #name))
#else
#include <dlfcn.h>
#define CALL(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen(arguments[1], RTLD_NOW), #name))
#endif

struct Record {
  struct {
    char name[64];
    int64_t item_size, byte_count;
  } header;
  void* data;  // a separate allocation of the exact size, so that AddressSanitizer detects an overrun
};

Record records[512];
int record_count;

const Record* find_record(const char* name) {
  for (const Record* record = records; record < records + record_count; ++record)
    if (!strcmp(record->header.name, name)) return record;
  return nullptr;
}

double get_setting(void*, const char* key) {
  const Record* record = find_record(key);
  return record ? *static_cast<double*>(record->data) : 0;
}

const void* get_tensor(void*, TensorRequest* request) {
  const Record* record = find_record(request->name);
  request->item_size = record->header.item_size;
  return record->data;
}

int main(int, char** arguments) {
  FILE *job = fopen("job", "rb"), *results = fopen("results", "wb");
  for (Record* record = records; fread(&record->header, sizeof(record->header), 1, job); ++record, ++record_count) {
    const size_t byte_count = record->header.byte_count;
    record->data = malloc(byte_count);
    if (fread(record->data, 1, byte_count, job) != byte_count) return 1;
  }
  const Checkpoint checkpoint{nullptr, get_setting, get_tensor};
  Weights* weights = CALL(grt_read_weights)(&checkpoint);
  const Record *offsets = find_record("offsets"), *vectors = find_record("vectors"), *states = find_record("states");
  TaskQueue queue{};  // it has no workers, but the work is split as if it had
  const Batch batch{static_cast<int32_t*>(find_record("ids")->data),
                    static_cast<int64_t*>(offsets->data),
                    offsets->header.byte_count / 8 - 1,
                    int64_t(get_setting(nullptr, "prompt_length")),
                    false,
                    weights->hidden_size,
                    static_cast<float*>(vectors->data),
                    static_cast<float*>(states->data),
                    get_setting(nullptr, "use_task_queue") ? &queue : nullptr};
  for (int64_t variant = 0; const char* name = CALL(grt_get_variant_name)(variant); ++variant) {
    Model* model = CALL(grt_create_model)(weights, variant, true);
    if (CALL(grt_encode)(model, weights->vocab_size, &batch) >= 0) return 2;
    CALL(grt_destroy_model)(model);
    puts(name);
    fwrite(vectors->data, 1, vectors->header.byte_count, results);
    fwrite(states->data, 1, states->header.byte_count, results);
  }
  CALL(grt_destroy_weights)(weights);
  for (int i = 0; i < record_count; ++i) free(records[i].data);
  return fclose(job) | fclose(results);
}

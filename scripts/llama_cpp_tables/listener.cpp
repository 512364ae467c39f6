// Overhears what libllama asks of a GGUF. It is loaded first, so its functions stand in for the
// library's own of the same names. Until `listen_to_loader` is called, each only passes the call on.

#include <cstdint>
#include <dlfcn.h>
#include <initializer_list>
#include <string>

#define CREATE_TENSOR                                                                             \
    "_ZN18llama_model_loader13create_tensorERK13llama_hparamsPKSt6vectorISt4pairIP19ggml_backend" \
    "_deviceP24ggml_backend_buffer_typeESaIS9_EESD_SD_SD_RK11LLM_TN_IMPLRKSt16initializer_listIlEi"
#define GET_WEIGHT "_ZNK18llama_model_loader10get_weightEPKc"
#define TENSOR_NAME "_ZNK11LLM_TN_IMPL3strB5cxx11Ev"

using Sizes = std::initializer_list<int64_t>;
using OnKey = void (*)(const char * key);
using OnTensor = bool (*)(const char * name, const int64_t * sizes, size_t rank, int flags);

static void * library;
static OnKey on_key;
static OnTensor on_tensor;
static int64_t blank_tensor[128];

template <typename Function> static Function original(const char * symbol) {
    return reinterpret_cast<Function>(dlsym(library, symbol));
}

extern "C" {

void pass_calls_to(void * handle) { library = handle; }

void listen_to_loader(OnKey key, OnTensor tensor) {
    on_key = key;
    on_tensor = tensor;
}

int64_t gguf_find_key(const void * file, const char * key) {
    static auto next = original<decltype(&gguf_find_key)>("gguf_find_key");
    if (on_key) {
        on_key(key);
    }
    return next(file, key);
}

void * create_tensor(void *, void *, void *, void *, void *, void *, void *, const Sizes &, int)
    asm(CREATE_TENSOR);

// The caller of `listen_to_loader` says whether the tensor exists, so the file needs none.
void * create_tensor(void * loader, void * settings, void * cpu, void * input, void * output,
                     void * layer, void * name, const Sizes & sizes, int flags) {
    static auto next = original<decltype(&create_tensor)>(CREATE_TENSOR);
    static auto name_text = original<std::string (*)(void *)>(TENSOR_NAME);
    if (!on_tensor) {
        return next(loader, settings, cpu, input, output, layer, name, sizes, flags);
    }
    bool exists = on_tensor(name_text(name).c_str(), sizes.begin(), sizes.size(), flags);
    return exists ? blank_tensor : nullptr;
}

void * get_weight(void *, const char *) asm(GET_WEIGHT);

// Some architectures look for a tensor to tell a whole model from a part of one.
void * get_weight(void * loader, const char * name) {
    static auto next = original<decltype(&get_weight)>(GET_WEIGHT);
    return on_tensor ? blank_tensor : next(loader, name);
}
}

// Owns the packed weights of a model.
#pragma once

class Arena {
 public:
  // Returns uninitialized memory, aligned to 64 bytes.
  template <class T>
  T* allocate_array(int64_t count) {
    void** block = static_cast<void**>(allocate(count * sizeof(T) + 64 + sizeof(void*)));
    *block = last_block_;
    last_block_ = block;
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block + 1) + 63) / 64 * 64);
  }

  void release_all() {
    while (void* block = last_block_) {
      last_block_ = *static_cast<void**>(block);
      release(block);
    }
  }

 private:
  void* last_block_ = nullptr;  // each block starts with the address of the previous one
};

// Stands in for HIP's runtime. It loads real fat binaries, and refuses to launch a kernel that they lack.
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>

struct dim3 { unsigned x, y, z; };
struct Kernel { std::string name; std::string_view code; };
static std::map<const void*, Kernel> kernels;
static dim3 pushed[2];
static std::string launches;

static std::string_view code_of(const char* bundle, const char* name) {
  const char* image = bundle;
  while (memcmp(image, ELFMAG, SELFMAG)) ++image;
  auto* header = (const Elf64_Ehdr*)image;
  auto* sections = (const Elf64_Shdr*)(image + header->e_shoff);
  for (auto* table = sections; table < sections + header->e_shnum; ++table) {
    if (table->sh_type != SHT_DYNSYM) continue;
    auto* symbols = (const Elf64_Sym*)(image + table->sh_offset);
    for (auto* symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbols; ++symbol) {
      if (strcmp(image + sections[table->sh_link].sh_offset + symbol->st_name, name)) continue;
      auto& text = sections[symbol->st_shndx];
      return {image + text.sh_offset + symbol->st_value - text.sh_addr, symbol->st_size};
    }
  }
  return {};
}

extern "C" {
const char* __hipRegisterFatBinary(const char** wrapper) { return wrapper[1]; }
void __hipUnregisterFatBinary(void*) {}
void __hipRegisterFunction(const char* bundle, const void* handle, const char*, const char* name) {
  kernels[handle] = {name, code_of(bundle, name)};
}
int __hipPushCallConfiguration(dim3 grid, dim3 block) { return pushed[0] = grid, pushed[1] = block, 0; }
int __hipPopCallConfiguration(dim3* grid, dim3* block) { return *grid = pushed[0], *block = pushed[1], 0; }

int hipLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments) {
  const Kernel& kernel = kernels.at(handle);
  if (kernel.code.empty()) {
    fprintf(stderr, "there is no code for %s\n", kernel.name.c_str());
    abort();
  }
  if (launches.size() < 1 << 16) launches += kernel.name + "\n";
  const size_t mark = kernel.code.find("\xED\x5E");
  if (mark == kernel.code.npos) return 0;
  const unsigned char factor = kernel.code[mark - 2], passes = kernel.code[mark - 1];
  volatile float *out = *(float**)arguments[0], *in = *(float**)arguments[1];
  for (int pass = 0; pass < passes; ++pass)
    for (unsigned at = 0; at < grid.x * block.x && at < *(unsigned*)arguments[2]; ++at) out[at] = in[at] * factor;
  return 0;
}

// The kernels that were launched since the last call, a line each.
const char* take_launches() {
  static std::string taken;
  taken = launches;
  launches.clear();
  return taken.c_str();
}
}

#include "device/image.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <vector>

#include "device/fault.h"

namespace emulator {

template <class T> static std::vector<T> read(std::ifstream &file, size_t offset, size_t bytes) {
    std::vector<T> items(bytes / sizeof(T));
    if (!file.seekg(offset).read(reinterpret_cast<char *>(items.data()), bytes))
        items.clear();
    return items;
}

static std::string demangled(const char *symbol) {
    char *plain = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
    std::string name = plain ? plain : symbol;
    free(plain);
    return name;
}

// Kernels are not exported, so only the file's own table of symbols has them.
std::string function_name(const void *entry) {
    Dl_info library;
    dladdr(__ehdr_start, &library);
    std::ifstream file(library.dli_fname, std::ios::binary);
    auto &header = *reinterpret_cast<const ElfW(Ehdr) *>(__ehdr_start);
    auto on_disk = read<char>(file, 0, sizeof header);

    if (!on_disk.empty() && !memcmp(on_disk.data(), &header, sizeof header)) { // it may have been rebuilt since
        auto sections = read<ElfW(Shdr)>(file, header.e_shoff, header.e_shnum * sizeof(ElfW(Shdr)));
        for (auto &section : sections) {
            if (section.sh_type != SHT_SYMTAB)
                continue;
            auto names = read<char>(file, sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
            for (auto &symbol : read<ElfW(Sym)>(file, section.sh_offset, section.sh_size))
                if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_value == image_offset(entry))
                    return demangled(&names[symbol.st_name]);
        }
    }
    return format("the kernel at %#zx", image_offset(entry));
}

unsigned launch_bound(const void *entry) {
#ifdef __aarch64__
    const uint32_t no_op = 0xD503201F;
#else
    const uint8_t no_op = 0x90;
#endif
    unsigned count = 0;
    for (auto *code = static_cast<decltype(&no_op)>(entry); *--code == no_op;)
        count++;
    return count / warpSize * warpSize; // the rest is padding
}

} // namespace emulator

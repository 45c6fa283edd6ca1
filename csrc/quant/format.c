#include "quant/format.h"

const char *pyllm_type_name(pyllm_type type) { return format_of(type).name; }

size_t pyllm_row_bytes(pyllm_type type, int64_t columns) {
    struct format format = format_of(type);
    if (!format.name || columns < 0 || columns % format.block_size)
        return 0;
    return (size_t)(columns / format.block_size) * format.block_bytes;
}

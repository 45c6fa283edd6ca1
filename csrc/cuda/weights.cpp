#include "cuda/weights.hpp"

// The rows go up a piece at a time, so that the host fills one while the GPU rearranges another.
static void fill_weight(queue &owner, const pyllm_weight &weight, const char *data, char *packed) {
    constexpr int64_t PIECE_BYTES = 16 << 20;
    const Matrices matrices = matrices_of(&weight);
    size_t row_size = pyllm_row_bytes(matrices.type, weight.columns);
    // Matrices of whole strips lie end to end as one tall one would.
    bool are_joined = is_float(matrices.type) || weight.rows % STRIP == 0;
    int64_t height = weight.rows * (are_joined ? weight.matrices : 1);
    int64_t piece_rows = smaller(larger(PIECE_BYTES / row_size / STRIP, 1) * STRIP, height);
    Buffer piece(owner, "loading a weight");
    char *rows = piece.reserve(piece_rows * row_size);
    for (int64_t matrix = 0; matrix < (are_joined ? 1 : weight.matrices); matrix++) {
        for (int64_t first = 0; first < height; first += piece_rows) {
            int64_t count = smaller(piece_rows, height - first);
            owner.upload(rows,
                         {const_cast<char *>(data) + (matrix * height + first) * row_size, count * row_size, 0, 1});
            launch_packing(owner.target(), matrices.type, rows, count, weight.columns,
                           packed + matrix * matrices.bytes + gpu_matrix_bytes(matrices.type, first, weight.columns));
        }
    }
    owner.finish();
}

char *pack_weight(queue &owner, const pyllm_weight &weight, const char *data) {
    char *packed = owner.allocate(weight.matrices * matrices_of(&weight).bytes, "a weight",
                                  "lower n_gpu_layers, or use a smaller quantization");
    try {
        fill_weight(owner, weight, data, packed);
    } catch (...) {
        owner.release(packed);
        throw;
    }
    return packed;
}

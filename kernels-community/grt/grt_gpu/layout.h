// Constants and argument structs shared by host and device. Every size is a run-time value, so each kernel is compiled
// once.

namespace grt {
namespace gpu {

enum { kFloat32, kFloat16, kBFloat16 };

// Enumerators, since Metal's global constants need an address space. A vector is a Float4.
enum {
  kBlockSize = 128,
  kRowsPerBlock = 16,
  kCascadeTileVectors = 8 * kBlockSize,  // each thread processes four pairs of four tokens
  kCascadeSavedVectors = 13,             // for each thread and stage: 8 inputs, 4 products and the feature norm
  kFeedForwardTileVectors = 2048,
  kSetsPerLaunch = 3,
};

// Each struct holds only ints: Metal's host passes them one by one. `dtype` is that of the op's tensors.

struct RowSizes {
  int dtype, token_count, hidden_size;
};

struct PoolSizes {
  int dtype, sequence_count, sequence_length, hidden_size;
};

struct SumSizes {
  int dtype, token_count, hidden_size, part_count;
};

// A set is one cascade's weights. `pair_count` covers all its stages. An uncoupled cascade has group_size 0.
struct WeightSizes {
  int dtype, pair_count, group_size, first_set, blocks_per_set;
};

// A tile holds 4 * vector_count tokens. shapes.h defines the other sizes.
struct CascadeSizes {
  int dtype, token_count, hidden_size, stage_count, level_count, group_size, span, is_mixer, cascade_count,
      vector_count, tile_count;
};

struct FeedForwardSizes {
  int dtype, token_count, hidden_size, stage_count, level_count, intermediate_size, active_size, vector_count,
      tile_count;
};

}  // namespace gpu
}  // namespace grt

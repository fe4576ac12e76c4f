// A convolution as an implicit GEMM, with a channels-last result. Each group is one matrix of a batch. The left operand's
// lines are the windows of the output's pixels, which are read in place, and the right operand's lines are the filters.
//
// Expects: `tiles.cuh` with A_ALONG, and BLOCKS, the number of blocks that should fit a multiprocessor.

// An element of the input, or a step between two.
//
// `coordinates` packs the spatial coordinates in the padded input into one word. Each axis has a bit field with a spare
// top bit, its guard, so that one addition compares all of the coordinates with their bounds.
struct Position {
    unsigned at, coordinates;
};

// A row-major numbering of up to four axes, innermost first, and the step that each axis makes through the input.
struct Numbering {
    Divisor sizes[3];
    Position steps[4];

    INLINE Position locate(unsigned number) const {
        Position position = {};
#pragma unroll
        for (int axis = 0; axis < 4; axis++) {
            const unsigned index = axis < 3 ? sizes[axis].take(number) : number;
            position.at += index * steps[axis].at, position.coordinates += index * steps[axis].coordinates;
        }
        return position;
    }
};

struct Windows {
    // The first element of each pixel's window, and the elements of a window in the order of a filter's.
    Numbering pixels, taps;
    // In `coordinates + low`, a guard is set if its coordinate is past the padding at the start. In `high - coordinates`,
    // it is set if its coordinate is before the padding at the end.
    unsigned low, high, guards;
};

struct WindowSource {
    using Mine = AShare;
    const A* data;
    const Windows& windows;
    unsigned end;
    Position corners[Mine::COPIES];

    INLINE WindowSource(const A* data, const Windows& windows, unsigned pixels, const Job& job) : data(data), windows(windows), end(job.end) {
#pragma unroll
        for (unsigned copy = 0; copy < Mine::COPIES; copy++) {
            // A line past the last pixel repeats that pixel, and its sums are not stored.
            corners[copy] = windows.pixels.locate(min(job.first_row + Mine::first_line() + Mine::line(copy, 0), pixels - 1));
            corners[copy].at += job.starts.x;
        }
    }

    INLINE Place place(unsigned copy, unsigned first, unsigned element) const {
        const unsigned inner = first + Mine::first_inner() + element, corner = corners[copy].coordinates;
        const Position tap = windows.taps.locate(inner);
        const unsigned guards = (corner + (windows.low + tap.coordinates)) & ((windows.high - tap.coordinates) - corner) & windows.guards;
        return {corners[copy].at + tap.at, bool((guards == windows.guards) & (inner < end))};
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) conv_tiles(unsigned first_block, const A* __restrict__ x, const B* __restrict__ weight, const Windows windows, const Lines filters, const Walk groups, const TileGrid grid, const TileOutput output) {
    const Job job(first_block + blockIdx.x, grid, groups, filters.len);
    compute_tile(WindowSource(x, windows, output.rows, job), weight, filters, grid, output, job);
}

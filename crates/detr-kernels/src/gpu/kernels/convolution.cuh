// Sliding windows over [batch, height, width, channels]: im2col, col2im and max pooling.
#pragma once
#include "common.cuh"

struct Pixel {
    int image, y, x;

    DEVICE Pixel(unsigned index, unsigned height, unsigned width) : image(index / width / height), y(index / width % height), x(index % width) {}
};

// A square window that is centred on its pixel. `channel_count` counts values, not vectors.
struct Window {
    Count batch_size, height, width, channel_count, output_height, output_width, size, stride, dilation;

    // The distance of a kernel row or column from the centre.
    DEVICE int get_offset(int tap) const { return (tap - (int)size / 2) * (int)dilation; }

    // The index of the input pixel that `output` reads at this tap, or -1 in the padding.
    DEVICE int find_input(Pixel output, int tap_y, int tap_x) const {
        unsigned y = output.y * (int)stride + get_offset(tap_y), x = output.x * (int)stride + get_offset(tap_x);
        return y < (unsigned)height && x < (unsigned)width ? (output.image * (int)height + (int)y) * (int)width + (int)x : -1;
    }

    // The output coordinate that reads the input coordinate at this tap, or -1.
    DEVICE int find_output(int input, int tap, int output_length) const {
        int centre = input - get_offset(tap), output = centre / (int)stride;
        return centre >= 0 && output * (int)stride == centre && output < output_length ? output : -1;
    }

    // Calls visit(output, output_index, tap) for each window that contains the input pixel.
    template <class Visit> DEVICE void visit_outputs(Pixel input, Visit visit) const {
        Pixel output = input;
        for (int tap_y = 0; tap_y < (int)size; tap_y++) {
            if ((output.y = find_output(input.y, tap_y, output_height)) < 0) continue;
            for (int tap_x = 0; tap_x < (int)size; tap_x++)
                if ((output.x = find_output(input.x, tap_x, output_width)) >= 0)
                    visit(output, (size_t)(output.image * (int)output_height + output.y) * output_width + output.x, tap_y * (int)size + tap_x);
        }
    }
};

// `patches` has a row for each output pixel: its window's values, zero-padded to `row_length` vectors of 8.
struct Patches {
    Tensor patches, image, addend;
    Window window;
    Count row_length;

    // Writes `patches`. N is the width of the loads from `image`.
    template <int N> DEVICE void run_im2col() const {
        unsigned pixel_length = window.channel_count / N, size = window.size;
        FOR_EACH_THREAD(index, window.batch_size * window.output_height * window.output_width * row_length) {
            Pixel output(index / (unsigned)row_length, window.output_height, window.output_width);
            unsigned column = index % (unsigned)row_length * (8 / N), tap = column / pixel_length, channel = column % pixel_length;
            unsigned tap_y = tap / size, tap_x = tap % size;
            int input = tap_y < size ? window.find_input(output, tap_y, tap_x) : -1;
            Vector<8> values = {};
            UNROLL for (int first = 0; first < 8; first += N) {
                if (input >= 0) {
                    Vector<N> loaded = image.load<N>((size_t)input * pixel_length + channel);
                    FOR_EACH_VALUE(i) values[first + i] = loaded[i];
                }
                if (++channel < pixel_length) continue;
                channel = 0;
                if (++tap_x == size) tap_x = 0, tap_y++;
                input = tap_y < size ? window.find_input(output, tap_y, tap_x) : -1;
            }
            patches.store<8>(index, values);
        }
    }

    // Writes `image`: `addend` plus the sum of all entries of `patches` that im2col copies from each value.
    template <int N> DEVICE void run_col2im() const {
        unsigned pixel_length = window.channel_count / N;
        FOR_EACH_THREAD(index, window.batch_size * window.height * window.width * pixel_length) {
            Vector<N> sums = addend.load_or_zero<N>(index);
            unsigned channel = index % pixel_length;
            window.visit_outputs(Pixel(index / pixel_length, window.height, window.width), [&](Pixel, size_t row, int tap) {
                Vector<N> values = patches.load<N>(row * row_length * (8 / N) + tap * pixel_length + channel);
                FOR_EACH_VALUE(i) sums[i] += values[i];
            });
            image.store<N>(index, sums);
        }
    }
};
VECTOR_KERNEL(im2col, Patches, run_im2col)
VECTOR_KERNEL(col2im, Patches, run_col2im)

// Max pooling over 3x3 windows. `output` is y in the forward pass, and dx in the backward pass.
struct MaxPool {
    Tensor output, x, dy;
    Window window;

    // Returns each channel's maximum, and writes the first tap that has it.
    template <int N> DEVICE Vector<N> find_maxima(Pixel pixel, unsigned channel, int (&taps)[N]) const {
        Vector<N> maxima;
        FOR_EACH_VALUE(i) maxima[i] = -INFINITY, taps[i] = 4;
        UNROLL for (int tap = 0; tap < 9; tap++) {
            int input = window.find_input(pixel, tap / 3, tap % 3);
            Vector<N> values = x.load<N>((size_t)max(input, 0) * ((unsigned)window.channel_count / N) + channel);
            FOR_EACH_VALUE(i) if (input >= 0 && values[i] > maxima[i]) maxima[i] = values[i], taps[i] = tap;
        }
        return maxima;
    }

    template <int N> DEVICE void run_forward() const {
        unsigned pixel_length = window.channel_count / N;
        FOR_EACH_THREAD(index, window.batch_size * window.output_height * window.output_width * pixel_length) {
            int taps[N];
            output.store<N>(index, find_maxima<N>(Pixel(index / pixel_length, window.output_height, window.output_width), index % pixel_length, taps));
        }
    }

    template <int N> DEVICE void run_backward() const {
        unsigned pixel_length = window.channel_count / N;
        FOR_EACH_THREAD(index, window.batch_size * window.height * window.width * pixel_length) {
            Vector<N> sums = {};
            unsigned channel = index % pixel_length;
            window.visit_outputs(Pixel(index / pixel_length, window.height, window.width), [&](Pixel pixel, size_t pixel_index, int tap) {
                int taps[N];
                find_maxima<N>(pixel, channel, taps);
                Vector<N> gradients = dy.load<N>(pixel_index * pixel_length + channel);
                FOR_EACH_VALUE(i) if (taps[i] == tap) sums[i] += gradients[i];
            });
            output.store<N>(index, sums);
        }
    }
};
VECTOR_KERNEL(max_pool, MaxPool, run_forward)
VECTOR_KERNEL(max_pool_backward, MaxPool, run_backward)

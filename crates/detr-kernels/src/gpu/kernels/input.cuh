// The model's inputs, built on the device: normalised images and sine position encodings.
#pragma once
#include "convolution.cuh"

// Normalises RGB images, and pads them with zeros to [batch_size, height, width, 3].
struct ImageNormalisation {
    struct Image {
        Count byte_offset, height, width;
    };
    float* output;
    const unsigned char* bytes;
    const Image* images;
    Count batch_size, height, width;
    double means[3], deviations[3];

    DEVICE void run() const {
        FOR_EACH_THREAD(index, batch_size * height * width) {
            Pixel pixel(index, height, width);
            Image image = images[pixel.image];
            bool is_valid = pixel.y < image.height && pixel.x < image.width;
            const unsigned char* rgb = bytes + image.byte_offset + 3 * (pixel.y * image.width + pixel.x);
            UNROLL for (int channel = 0; channel < 3; channel++)
                output[3 * (size_t)index + channel] = is_valid ? (rgb[channel] / 255.0f - (float)means[channel]) / (float)deviations[channel] : 0.0f;
        }
    }
};
KERNEL(normalise_images, ImageNormalisation, run)

// Writes [image_count, height, width, 2, frequency_count] pairs of a sine and a cosine: y first, then x.
// `radians_per_token` is [image_count, 2].
struct SinePositions {
    Vector<2>* output;
    const double *radians_per_token, *frequencies;
    Count image_count, height, width, frequency_count;
    double first_coordinate;

    DEVICE void run() const {
        unsigned count = frequency_count;
        FOR_EACH_THREAD(index, image_count * height * width * 2 * count) {
            Pixel pixel(index / count / 2, height, width);
            unsigned axis = index / count % 2;
            float angle = ((axis == 0 ? pixel.y : pixel.x) + first_coordinate) * radians_per_token[2 * pixel.image + axis] * frequencies[index % count];
            output[index] = {sinf(angle), cosf(angle)};
        }
    }
};
KERNEL(sine_positions, SinePositions, run)

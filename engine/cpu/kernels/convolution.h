// Causal convolutions, and LFM2's mixer, which is little else.
#pragma once

#include "projection.h"

// One vector of outputs. `inputs` has one line for each tap, and each starts at the channel `first`.
INLINE floats convolve(const Convolution *convolution, const float **inputs, int first, int offset) {
    floats sum = AT(floats, convolution->bias + first + offset);
    const float *weights = convolution->weights + first + offset;
    for (int tap = 0; tap < convolution->taps; tap++, weights += convolution->channels)
        sum = multiply_add(AT(floats, weights), AT(floats, inputs[tap] + offset), sum);
    return sum;
}

static float *cached_input(const ShortConvolution *mixer, const Segment *segment, int position) {
    const Cache *cache = mixer->cache;
    char *block = cache->blocks + (size_t)segment->blocks[cache->pool][position / BLOCK] * cache->block_bytes;
    return line((float *)block, position % BLOCK, mixer->convolution.channels);
}

static void run_short_convolution(Pass *pass, const ShortConvolution *mixer, const float *norm) {
    const Workspace *work = pass->work;
    int channels = mixer->convolution.channels, taps = mixer->convolution.taps;
    Product products[] = {{mixer->key, work->key}, {mixer->gate, work->gate}, {mixer->value, work->value}};
    project(pass, products, 3, work->residual, norm);
    EACH_ROW(pass, place) {
        const Row *row = row_at(pass, place);
        const float *key = line(work->key, place, channels), *value = line(work->value, place, channels);
        float *input = cached_input(mixer, segment_of(pass, row), row->position);
        EACH_VECTOR(i, channels) AT(floats, input + i) = AT(floats, key + i) * AT(floats, value + i);
    }
    float zeros[channels];
    memset(zeros, 0, sizeof zeros);
    EACH_ROW(pass, place) {
        const Row *row = row_at(pass, place);
        const float *inputs[taps], *gate = line(work->gate, place, channels);
        for (int tap = 0, position = row->position + 1 - taps; tap < taps; tap++, position++)
            inputs[tap] = position < 0 ? zeros : cached_input(mixer, segment_of(pass, row), position);
        float *mixed = line(work->mixed, place, channels);
        EACH_VECTOR(i, channels)
            AT(floats, mixed + i) = AT(floats, gate + i) * convolve(&mixer->convolution, inputs, 0, i);
    }
    project_update(pass, mixer->output);
}

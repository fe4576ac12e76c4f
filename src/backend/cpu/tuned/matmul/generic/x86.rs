//! The tile kernels for AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::tile::tile_kernel;

tile_kernel! {
    #[target_feature(enable = "avx2,fma")]
    AVX2_F64: 2 vectors of 4 lanes, k_group 1;
    splat(word: f64) -> __m256d = _mm256_set1_pd(word);
    widen(cells: __m256d) = cells;
    add_product(sums: __m256d, left, right) = _mm256_fmadd_pd(left, right, sums);
    add = _mm256_add_pd;
}

tile_kernel! {
    #[target_feature(enable = "avx2")]
    AVX2_I32: 2 vectors of 8 lanes, k_group 1;
    splat(word: i32) -> __m256i = _mm256_set1_epi32(word);
    widen(cells: __m256i) = cells;
    add_product(sums: __m256i, left, right) = _mm256_add_epi32(sums, _mm256_mullo_epi32(left, right));
    add = _mm256_add_epi32;
}

// Both operands are widened to 16 bits, since the instruction that multiplies bytes, `vpmaddubsw`, saturates.
tile_kernel! {
    #[target_feature(enable = "avx2")]
    AVX2_BYTES: 2 vectors of 8 lanes, k_group 2;
    splat(word: i32) -> __m256i = _mm256_set1_epi32(word);
    widen(cells: __m128i) = _mm256_cvtepi8_epi16(cells);
    add_product(sums: __m256i, left, right) = _mm256_add_epi32(sums, _mm256_madd_epi16(left, right));
    add = _mm256_add_epi32;
}

tile_kernel! {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    AVX512_F64: 4 vectors of 8 lanes, k_group 1;
    splat(word: f64) -> __m512d = _mm512_set1_pd(word);
    widen(cells: __m512d) = cells;
    add_product(sums: __m512d, left, right) = _mm512_fmadd_pd(left, right, sums);
    add = _mm512_add_pd;
}

tile_kernel! {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    AVX512_I32: 4 vectors of 16 lanes, k_group 1;
    splat(word: i32) -> __m512i = _mm512_set1_epi32(word);
    widen(cells: __m512i) = cells;
    add_product(sums: __m512i, left, right) = _mm512_add_epi32(sums, _mm512_mullo_epi32(left, right));
    add = _mm512_add_epi32;
}

tile_kernel! {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    AVX512_I64: 4 vectors of 8 lanes, k_group 1;
    splat(word: i64) -> __m512i = _mm512_set1_epi64(word);
    widen(cells: __m512i) = cells;
    add_product(sums: __m512i, left, right) = _mm512_add_epi64(sums, _mm512_mullo_epi64(left, right));
    add = _mm512_add_epi64;
}

tile_kernel! {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    AVX512_BYTES: 4 vectors of 16 lanes, k_group 2;
    splat(word: i32) -> __m512i = _mm512_set1_epi32(word);
    widen(cells: __m256i) = _mm512_cvtepi8_epi16(cells);
    add_product(sums: __m512i, left, right) = _mm512_add_epi32(sums, _mm512_madd_epi16(left, right));
    add = _mm512_add_epi32;
}

tile_kernel! {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
    VNNI_BYTES: 4 vectors of 16 lanes, k_group 4;
    splat(word: i32) -> __m512i = _mm512_set1_epi32(word);
    widen(cells: __m512i) = cells;
    add_product(sums: __m512i, left, right) = _mm512_dpbusd_epi32(sums, left, right);
    add = _mm512_add_epi32;
}

//! What the compiler does not vectorize well.

type Line = [u8; 64];
/// Up to 16 bytes, in two registers.
pub type Words = [u64; 2];

/// The sum of every byte. It takes a quarter of the instructions of the plain form.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn byte_sum(first: Line, others: impl ExactSizeIterator<Item = Line>) -> u32 {
    if others.len() == 0 {
        return x86_64::sum([first].into_iter());
    }
    std::hint::cold_path();
    x86_64::sum([first].into_iter()) + x86_64::long_sum(others)
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn byte_sum(first: Line, others: impl ExactSizeIterator<Item = Line>) -> u32 {
    others.chain([first]).map(|line| line.into_iter().map(u32::from).sum::<u32>()).sum()
}

#[cfg(target_arch = "x86_64")]
pub use x86_64::byte_sum_of_words;

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn byte_sum_of_words(words: [Words; 3]) -> u32 {
    words.into_iter().flatten().flat_map(u64::to_le_bytes).map(u32::from).sum()
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::{arch::x86_64::*, mem::transmute};

    use super::{Line, Words};

    #[inline(always)]
    pub fn sum(lines: impl Iterator<Item = Line>) -> u32 {
        // SAFETY: every x86-64 has SSE2, and any bytes make a vector.
        unsafe {
            let zero = _mm_setzero_si128();
            add_halves(lines.fold(zero, |halves, line| {
                let [a, b, c, d] =
                    transmute::<Line, [__m128i; 4]>(line).map(|part| _mm_sad_epu8(part, zero));
                _mm_add_epi32(halves, _mm_add_epi32(_mm_add_epi32(a, b), _mm_add_epi32(c, d)))
            }))
        }
    }

    #[inline(always)]
    pub fn byte_sum_of_words(words: [Words; 3]) -> u32 {
        // SAFETY: every x86-64 has SSE2, and any bytes make a vector.
        unsafe {
            let [a, b, c] = transmute::<[Words; 3], [__m128i; 3]>(words)
                .map(|part| _mm_sad_epu8(part, _mm_setzero_si128()));
            add_halves(_mm_add_epi32(_mm_add_epi32(a, c), b))
        }
    }

    #[inline(always)]
    fn add_halves(halves: __m128i) -> u32 {
        // SAFETY: every x86-64 has SSE2.
        unsafe { _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_shuffle_epi32::<2>(halves))) as u32 }
    }

    #[inline(never)]
    pub fn long_sum(lines: impl Iterator<Item = Line>) -> u32 {
        // SAFETY: the CPU has AVX2.
        if is_x86_feature_detected!("avx2") { unsafe { sum_by_avx2(lines) } } else { sum(lines) }
    }

    #[target_feature(enable = "avx2")]
    fn sum_by_avx2(lines: impl Iterator<Item = Line>) -> u32 {
        let zero = _mm256_setzero_si256();
        let mut quarters = zero;
        for line in lines {
            // SAFETY: any bytes make a vector.
            let [a, b] = unsafe { transmute::<Line, [__m256i; 2]>(line) };
            let both = _mm256_add_epi64(_mm256_sad_epu8(a, zero), _mm256_sad_epu8(b, zero));
            quarters = _mm256_add_epi64(quarters, both);
        }
        // SAFETY: a vector is four such numbers.
        unsafe { transmute::<__m256i, [u64; 4]>(quarters) }.into_iter().sum::<u64>() as u32
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_byte_counts_once() {
        let counting = std::array::from_fn(|index| index as u8);
        assert_eq!(super::byte_sum(counting, [].into_iter()), 2016);
        assert_eq!(super::byte_sum([0; 64], [counting; 3].into_iter()), 3 * 2016);
        assert_eq!(super::byte_sum(counting, [[255; 64]; 512].into_iter()), 2016 + 255 * 32768);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_cpu_without_avx2_gets_the_same_sum() {
        assert_eq!(super::x86_64::sum([[255; 64]; 512].into_iter()), 255 * 32768);
    }
}

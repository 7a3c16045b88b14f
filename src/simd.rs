//! What the compiler does not vectorize well: the sum of many bytes.

type Line = [u8; 64];
/// Up to 16 bytes, in two registers.
pub type Words = [u64; 2];

#[cfg(not(target_arch = "x86_64"))]
pub use portable::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable {
    use super::{Line, Words};

    #[derive(Default)]
    pub struct ByteSum(u32);

    impl ByteSum {
        #[inline(always)]
        pub fn add(&mut self, words: Words) -> [u8; 16] {
            let bytes: [u8; 16] = zerocopy::transmute!(std::hint::black_box(words).map(u64::to_le));
            self.0 += bytes.into_iter().map(u32::from).sum::<u32>();
            bytes
        }

        #[inline(always)]
        pub fn total(self) -> u32 {
            self.0
        }
    }

    #[inline(always)]
    pub fn byte_sum(first: Line, others: impl ExactSizeIterator<Item = Line>) -> u32 {
        others.chain([first]).map(|line| line.into_iter().map(u32::from).sum::<u32>()).sum()
    }
}

/// It takes a quarter of the instructions of the portable form.
#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::{arch::asm, arch::x86_64::*, hint::cold_path, mem::transmute};

    use super::{Line, Words};

    /// Fewer are summed before AVX2 has repaid its calls.
    const MIN_AVX2_LINES: usize = 3;

    /// One sum for each word.
    pub struct ByteSum(__m128i);

    impl Default for ByteSum {
        #[inline(always)]
        fn default() -> Self {
            // SAFETY: every x86-64 has SSE2.
            Self(unsafe { _mm_setzero_si128() })
        }
    }

    impl ByteSum {
        /// Gives the bytes that it has summed. The compiler cannot load those from their source again.
        #[inline(always)]
        pub fn add(&mut self, words: Words) -> [u8; 16] {
            // SAFETY: any bytes make a vector, and the assembly has no instruction.
            unsafe {
                let mut vector = transmute::<Words, __m128i>(words);
                asm!("/* {} */", inout(xmm_reg) vector, options(pure, nomem, nostack, preserves_flags));
                self.add_vector(vector);
                transmute::<__m128i, [u8; 16]>(vector)
            }
        }

        #[inline(always)]
        fn add_vector(&mut self, vector: __m128i) {
            // SAFETY: every x86-64 has SSE2.
            self.0 = unsafe { _mm_add_epi32(self.0, _mm_sad_epu8(vector, _mm_setzero_si128())) };
        }

        #[inline(always)]
        fn add_line(&mut self, line: Line) {
            // SAFETY: any bytes make a vector.
            let vectors = unsafe { transmute::<Line, [__m128i; 4]>(line) };
            vectors.into_iter().for_each(|vector| self.add_vector(vector));
        }

        #[inline(always)]
        pub fn total(self) -> u32 {
            // SAFETY: every x86-64 has SSE2.
            unsafe {
                _mm_cvtsi128_si32(_mm_add_epi32(self.0, _mm_shuffle_epi32::<2>(self.0))) as u32
            }
        }
    }

    #[inline(always)]
    pub fn byte_sum(first: Line, others: impl ExactSizeIterator<Item = Line>) -> u32 {
        if others.len() == 0 {
            return sum_by_sse2([first].into_iter());
        }
        cold_path();
        sum_by_sse2([first].into_iter()) + long_sum(others)
    }

    #[inline(always)]
    pub(super) fn sum_by_sse2(lines: impl Iterator<Item = Line>) -> u32 {
        let mut sum = ByteSum::default();
        lines.for_each(|line| sum.add_line(line));
        sum.total()
    }

    #[inline(never)]
    fn long_sum(lines: impl ExactSizeIterator<Item = Line>) -> u32 {
        let uses_avx2 = lines.len() >= MIN_AVX2_LINES && is_x86_feature_detected!("avx2");
        // SAFETY: the CPU has AVX2.
        if uses_avx2 { unsafe { sum_by_avx2(lines) } } else { sum_by_sse2(lines) }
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
    use super::*;

    #[test]
    fn every_byte_counts_once() {
        let counting = std::array::from_fn(|index| index as u8);
        for byte_sum in [byte_sum, portable::byte_sum] {
            for lines in 0..5 {
                assert_eq!(
                    byte_sum(counting, vec![counting; lines].into_iter()),
                    (1 + lines as u32) * 2016
                );
            }
            assert_eq!(byte_sum(counting, vec![[255; 64]; 512].into_iter()), 2016 + 255 * 32768);
        }
    }

    #[test]
    fn so_does_every_byte_of_a_word() {
        let (mut sum, mut portable) = (ByteSum::default(), portable::ByteSum::default());
        for words in [[u64::MAX, 0x0807_0605_0403_0201], [1 << 63, u64::MAX]] {
            let bytes = words.map(u64::to_le_bytes);
            assert_eq!([sum.add(words), portable.add(words)], [bytes.as_flattened(); 2]);
        }
        assert_eq!([sum.total(), portable.total()], [16 * 255 + 36 + 128; 2]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_cpu_without_avx2_gets_the_same_sum() {
        assert_eq!(x86_64::sum_by_sse2([[255; 64]; 512].into_iter()), 255 * 32768);
    }
}

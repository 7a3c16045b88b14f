//! What the compiler does not vectorize well.

/// The sum of every byte. It takes a quarter of the instructions of the plain form.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn byte_sum(first: [u8; 64], others: impl Iterator<Item = [u8; 64]>) -> u32 {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 has SSE2, and any bytes make a vector.
    unsafe {
        let halves_of = |line| {
            let parts = std::mem::transmute::<[u8; 64], [__m128i; 4]>(line);
            let [a, b, c, d] = parts.map(|part| _mm_sad_epu8(part, _mm_setzero_si128()));
            _mm_add_epi32(_mm_add_epi32(a, b), _mm_add_epi32(c, d))
        };
        let halves = others.fold(halves_of(first), |sum, line| _mm_add_epi32(sum, halves_of(line)));
        _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_shuffle_epi32::<2>(halves))) as u32
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn byte_sum(first: [u8; 64], others: impl Iterator<Item = [u8; 64]>) -> u32 {
    others.chain([first]).map(|line| line.into_iter().map(u32::from).sum::<u32>()).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_byte_counts_once() {
        let counting = std::array::from_fn(|index| index as u8);
        assert_eq!(super::byte_sum(counting, [[255; 64]; 512].into_iter()), 2016 + 255 * 32768);
    }
}

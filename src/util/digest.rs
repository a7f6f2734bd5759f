//! A small hash that is built up one word at a time.

/// A 32-bit hash of some content. The default is that of no content.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Digest(u32);

impl Digest {
    /// The digest of this content followed by `word`.
    #[inline]
    #[must_use]
    pub fn with(self, word: u64) -> Digest {
        let word = word ^ u64::from(self.0).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
        let folded = product as u64 ^ (product >> 64) as u64;
        // With one multiplication alone, words at some even spacings would share their high bits,
        // and so their bucket.
        Digest(((folded ^ folded >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32) as u32)
    }

    /// One of `count` buckets.
    #[inline]
    pub fn bucket(self, count: usize) -> usize {
        ((u64::from(self.0) * count as u64) >> 32) as usize
    }

    /// The 16 bits that choose no bucket, unless there are more than 2¹⁶.
    #[inline]
    pub fn tag(self) -> u16 {
        self.0 as u16
    }

    /// One of 32 bits. It is chosen by other parts of the digest than the bucket is.
    #[inline]
    pub fn bit(self) -> u32 {
        1 << (self.0 % 32)
    }
}

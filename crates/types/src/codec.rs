//! The binary encodings that the log and the store share: LEB128 numbers and length-prefixed bytes.

use crate::{Error, Result};

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Writes the length, then the bytes.
#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Reads what the `put_` functions wrote. Short or malformed input is an error, never a panic.
#[derive(Clone, Copy, Debug)]
pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(malformed)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        self.array().map(|[byte]| byte)
    }

    #[inline(always)]
    pub fn varint(&mut self) -> Result<u64> {
        let low = |byte: &u8| u64::from(byte & 0x7F);
        let (number, rest) = match self.0 {
            [a @ ..0x80, rest @ ..] => (low(a), rest),
            [a, b @ ..0x80, rest @ ..] => (low(a) | low(b) << 7, rest),
            [a, b, c @ ..0x80, rest @ ..] => (low(a) | low(b) << 7 | low(c) << 14, rest),
            _ => {
                // The call works on a copy, which lets `self` stay in registers.
                let mut copy = *self;
                let number = copy.long_varint()?;
                (number, copy.0)
            }
        };
        self.0 = rest;
        Ok(number)
    }

    fn long_varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed())
    }

    /// A varint that must fit a narrower type.
    #[inline]
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        T::try_from(self.varint()?).map_err(|_| malformed())
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let count = self.number()?;
        self.take(count)
    }
}

#[cold]
fn malformed() -> Error {
    Error::corrupt("encoded data is cut short or malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_trip_and_short_input_is_an_error() {
        for number in [0, 127, 128, 16_383, 16_384, (1 << 21) - 1, 1 << 21, 1 << 35, u64::MAX] {
            let mut out = Vec::new();
            put_varint(&mut out, number);
            assert_eq!(Decoder(&out).varint().unwrap(), number);
            assert!(Decoder(&out[..out.len() - 1]).varint().is_err());
        }
        assert!(Decoder(&[5, 1, 2]).bytes().is_err());
    }
}

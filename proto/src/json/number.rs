//! Numbers. An integer and a float stay apart, so `1` and `1.0` come back as they were written.

use std::cmp::Ordering;

use half::{bf16, f16};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i64),
    /// Always finite. An integer above `i64::MAX` is one too, as soon as it is used as a number.
    Float(f64),
}

impl Number {
    /// Reads a number's canonical text.
    #[inline]
    pub fn of(text: &[u8]) -> Self {
        let text = str::from_utf8(text).unwrap_or_default();
        match text.parse() {
            Ok(integer) => Self::Integer(integer),
            Err(_) => Self::Float(text.parse().unwrap_or_default()),
        }
    }

    #[inline]
    pub fn text(self) -> SmallVec<[u8; 24]> {
        match self {
            Self::Integer(integer) => itoa::Buffer::new().format(integer).as_bytes().into(),
            Self::Float(float) => ryu::Buffer::new().format(float).as_bytes().into(),
        }
    }

    #[inline]
    pub fn as_float(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    pub fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(own), Self::Integer(other)) => Some(own.cmp(&other)),
            _ => self.as_float().partial_cmp(&other.as_float()),
        }
    }
}

/// The kind of float in which RedisJSON keeps an array of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    BrainFloat16,
    Float16,
    Float32,
    Float64,
}

impl Precision {
    fn narrow(self, number: f64) -> f64 {
        match self {
            Self::BrainFloat16 => bf16::from_f64(number).into(),
            Self::Float16 => f16::from_f64(number).into(),
            Self::Float32 => f64::from(number as f32),
            Self::Float64 => number,
        }
    }

    /// What RedisJSON shows for `number` once it has this precision: the shortest decimal that has
    /// the same bits there. It is `None` if the number is out of range.
    pub(super) fn round(self, number: f64) -> Option<f64> {
        let narrowed = Some(self.narrow(number)).filter(|narrowed| narrowed.is_finite())?;
        Some(match self {
            Self::Float64 => narrowed,
            Self::Float32 => ryu::Buffer::new().format(narrowed as f32).parse().ok()?,
            _ if narrowed.fract() == 0.0 => narrowed,
            _ => {
                let magnitude = narrowed.abs().log10().floor() as i32;
                let with_decimals = |decimals: i32| {
                    let scaled = (narrowed * 10_f64.powi(decimals - magnitude)).round();
                    format!("{scaled}e{}", magnitude - decimals).parse().ok()
                };
                let mut candidates = (0..5).filter_map(with_decimals);
                candidates.find(|it| self.narrow(*it) == narrowed).unwrap_or(narrowed)
            }
        })
    }
}

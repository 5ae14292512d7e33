//! Grisu2, from Florian Loitsch, "Printing Floating-Point Numbers Quickly and Accurately with
//! Integers" (2010).
//!
//! Its digits always read back as the same double, but now and then they are not the shortest or
//! the closest. Redis prints scores with it, so a better algorithm would give different replies.
//! The last digit depends on the choice of cached power, which therefore follows Redis's.

use std::f64::consts::LOG10_2;

/// `digits * 10^exponent`.
pub(super) struct Decimal {
    pub digits: u64,
    pub exponent: i32,
}

/// `significand * 2^exponent`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Binary {
    significand: u64,
    exponent: i32,
}

const POWER_FIRST: i32 = -348;
const POWER_STEP: i32 = 8;
const POWERS: [Binary; 87] = {
    let mut powers = [Binary { significand: 0, exponent: 0 }; 87];
    let mut index = 0;
    while index < powers.len() {
        powers[index] = power_of_ten(POWER_FIRST + POWER_STEP * index as i32);
        index += 1;
    }
    powers
};

/// `10^power`, rounded to 64 bits. Working with 124 keeps the error of the steps far below that.
const fn power_of_ten(mut power: i32) -> Binary {
    let mut significand = 1_u128 << 123;
    let mut exponent = -123;
    while power != 0 {
        if power > 0 {
            significand *= 10;
        } else {
            significand = (significand << 4) / 10;
            exponent -= 4;
        }
        let excess = 4 - significand.leading_zeros();
        significand >>= excess;
        exponent += excess as i32;
        power -= power.signum();
    }
    Binary { significand: ((significand + (1 << 59)) >> 60) as u64, exponent: exponent + 60 }
}

/// A power of ten that scales a 64-bit significand with this exponent to between 4 and 32 bits
/// before the binary point, and its decimal exponent.
fn cached_power(exponent: i32) -> (Binary, i32) {
    let estimate = (f64::from(-exponent - 87) * LOG10_2) as i32;
    let mut index = (estimate - POWER_FIRST) / POWER_STEP;
    loop {
        let power = POWERS[index as usize];
        match exponent + power.exponent + 64 {
            ..-60 => index += 1,
            -31.. => index -= 1,
            _ => return (power, POWER_FIRST + POWER_STEP * index),
        }
    }
}

/// The digits of a finite, positive double.
pub(super) fn to_decimal(value: f64) -> Decimal {
    const HIDDEN_BIT: u64 = 1 << 52;
    let bits = value.to_bits();
    let (significand, exponent) = match (bits >> 52) as i32 {
        0 => (bits, -1074),
        biased => (bits % HIDDEN_BIT + HIDDEN_BIT, biased - 1075),
    };

    // The value and the midpoints to its neighbours, in quarters of its last place. Below a power
    // of two, doubles lie twice as close.
    let exact = significand * 4;
    let upper = exact + 2;
    let lower = exact - if significand == HIDDEN_BIT { 1 } else { 2 };

    let shift = upper.leading_zeros();
    let exponent = exponent - 2 - shift as i32;
    let (power, decimal_exponent) = cached_power(exponent);
    let [lower, exact, upper] = [lower, exact, upper].map(|quarters| {
        let product = u128::from(quarters << shift) * u128::from(power.significand);
        ((product + (1 << 63)) >> 64) as u64
    });

    // Narrowing the interval by one unit at each end covers the rounding of the products.
    let fraction_bits = (exponent + power.exponent + 64).unsigned_abs();
    let scaled = shortest_within(lower + 1, exact, upper - 1, fraction_bits);
    Decimal { digits: scaled.digits, exponent: scaled.exponent - decimal_exponent }
}

/// The shortest decimal between two fixed-point numbers, and among those the nearest to `exact`.
fn shortest_within(lower: u64, exact: u64, upper: u64, fraction_bits: u32) -> Decimal {
    let one = 1_u64 << fraction_bits;
    // All of these are distances down from `upper`, in one unit.
    let (mut to_lower, mut to_exact) = (upper - lower, upper - exact);
    let mut to_digits = upper % one;
    let mut last_place = one;
    let (mut digits, mut exponent) = (upper / one, 0);

    if to_digits <= to_lower {
        // The whole part suffices: drop its trailing digits for as long as that stays true.
        while digits >= 10 && to_digits + digits % 10 * last_place <= to_lower {
            to_digits += digits % 10 * last_place;
            digits /= 10;
            last_place *= 10;
            exponent += 1;
        }
    } else {
        while to_digits >= to_lower {
            to_digits *= 10;
            to_lower *= 10;
            to_exact *= 10;
            digits = digits * 10 + (to_digits >> fraction_bits);
            to_digits &= one - 1;
            exponent -= 1;
        }
    }

    while to_lower - to_digits >= last_place
        && (to_digits + last_place).abs_diff(to_exact) < to_digits.abs_diff(to_exact)
    {
        digits -= 1;
        to_digits += last_place;
    }
    Decimal { digits, exponent }
}

#[cfg(test)]
mod tests {
    use rustc_apfloat::Float;
    use rustc_apfloat::ieee::X87DoubleExtended;

    use super::*;

    #[test]
    fn cached_powers_are_correctly_rounded() {
        for (power, cached) in (POWER_FIRST..).step_by(POWER_STEP as usize).zip(POWERS) {
            let exact: X87DoubleExtended = format!("1e{power}").parse().unwrap();
            let significand = exact.to_bits() as u64;
            assert_eq!(cached, Binary { significand, exponent: exact.ilogb() - 63 });
        }
    }
}

//! Readers for single values, as people type them.
//!
//! Each one fails with a phrase that completes "must be ...".

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::verbs::Subnet;

/// What a value should have been.
pub type Expected = String;

/// The longest time that a setting may hold: a year, so that adding it to a clock cannot overflow.
const MAX_SECONDS: f64 = 365.0 * 86400.0;

/// Drops the padding, trailing comment and quotes that Open MPI leaves on a value from a file.
pub fn bare(text: &str) -> &str {
    unquoted(text.split('#').next().unwrap_or_default())
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

/// The items of a list, which commas or spaces separate.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// A decimal or hexadecimal number. A decimal one may end in `k`, `m` or `g`, and in `B` or `iB`.
pub fn number(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let shift = match &text[digits.len()..] {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    digits.trim_end().parse::<u64>().ok()?.checked_mul(1 << shift)
}

pub fn whole<T>(text: &str, range: RangeInclusive<T>) -> Result<T, Expected>
where
    T: TryFrom<u64> + PartialOrd + Display,
{
    number(text)
        .and_then(|number| T::try_from(number).ok())
        .filter(|number| range.contains(number))
        .ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

pub fn bytes(text: &str, range: RangeInclusive<usize>) -> Result<usize, Expected> {
    let (least, most) = (size_text(*range.start()), size_text(*range.end()));
    whole(text, range).map_err(|_| format!("a size from {least} to {most} bytes"))
}

/// A size in the shortest form that [`number`] reads back exactly.
fn size_text(bytes: usize) -> String {
    [(30, 'g'), (20, 'm'), (10, 'k')]
        .into_iter()
        .find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift))
        .map_or(bytes.to_string(), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

/// Reads with `read`, unless the text is the number that openib used for "choose for me".
pub fn unless<T>(
    text: &str,
    automatic: &str,
    read: impl FnOnce(&str) -> Result<T, Expected>,
) -> Result<Option<T>, Expected> {
    if text == automatic {
        return Ok(None);
    }
    read(text).map(Some).map_err(|expected| format!("{expected}, or {automatic} for automatic"))
}

pub fn switch(text: &str) -> Result<bool, Expected> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "enabled" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "disabled" => Ok(false),
        other => other
            .parse::<i64>()
            .map(|number| number != 0)
            .map_err(|_| "0 or 1 (or true, false, yes, no, on, off)".into()),
    }
}

/// A switch that may also be -1, for "choose for me".
pub fn tristate(text: &str) -> Result<Option<bool>, Expected> {
    // Any number may be a switch's "on", but here another could be meant as a fourth choice.
    let is_stray_number = text.parse::<i64>().is_ok_and(|number| !(-1..=1).contains(&number));
    unless(text, "-1", |text| switch(if is_stray_number { "" } else { text }))
}

/// Names such as `mlx5_0`, `mlx5_0:1` and `eth2`. Whether they exist differs from host to host.
pub fn interfaces(text: &str) -> Result<Vec<String>, Expected> {
    let names: Vec<_> = items(text).map(String::from).collect();
    // A word processor's quotes and commas would otherwise become part of a name.
    if names.is_empty() || !names.iter().all(|name| name.is_ascii()) {
        return Err("a list of devices or ports in ASCII, such as mlx5_0,mlx5_1:1".into());
    }
    Ok(names)
}

pub fn subnets(text: &str) -> Result<Vec<Subnet>, Expected> {
    let subnets: Option<Vec<_>> = items(text).map(|item| item.parse().ok()).collect();
    subnets
        .filter(|subnets| !subnets.is_empty())
        .ok_or_else(|| "a list of subnets, such as 10.1.0.0/16,fd00::/64".into())
}

/// Seconds, with 0 for "never".
pub fn interval(text: &str) -> Result<Option<Duration>, Expected> {
    let seconds = text.strip_suffix('s').unwrap_or(text).trim_end().parse::<f64>().ok();
    seconds
        .filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds))
        .map(|seconds| Some(Duration::from_secs_f64(seconds)).filter(|time| !time.is_zero()))
        .ok_or_else(|| "a number of seconds up to a year, such as 30 or 0.5, or 0 for never".into())
}

pub fn timeout(text: &str) -> Result<Duration, Expected> {
    let time = interval(text).ok().flatten();
    time.ok_or_else(|| "a number of seconds above 0 and up to a year, such as 30 or 0.5".into())
}

/// A path MTU in bytes, from bytes or from the verbs code.
pub fn mtu_bytes(text: &str) -> Result<u32, Expected> {
    match number(text) {
        Some(code @ 1..=5) => Ok(128 << code),
        Some(bytes @ (256 | 512 | 1024 | 2048 | 4096)) => Ok(bytes as u32),
        _ => Err("256, 512, 1024, 2048 or 4096 bytes, or their codes 1 to 5".into()),
    }
}

pub const FLAG_PUT: u64 = 0x2;
pub const FLAG_GET: u64 = 0x4;
/// Plain and fetching atomics: the plug-in offers both or neither.
pub const FLAG_ATOMICS: u64 = 0x8000 | 0x10000;

/// Open MPI's word of BTL flags, as a number or a list of names.
pub fn flags(text: &str) -> Result<u64, Expected> {
    items(text).try_fold(0, |word, item| {
        let bits = match item.to_ascii_lowercase().as_str() {
            "put" => Some(FLAG_PUT),
            "get" => Some(FLAG_GET),
            "rdma" => Some(FLAG_PUT | FLAG_GET),
            "atomics" | "fetching-atomics" => Some(FLAG_ATOMICS),
            // Sending is always on. The rest appear in lists copied from `ompi_info`.
            "send" | "inplace" | "signaled" | "static" | "failover" | "need-ack" | "need-csum"
            | "hetero-rdma" | "rdma-flush" | "cuda-put" | "cuda-get" | "cuda-async-send"
            | "cuda-async-recv" => Some(0),
            other => number(other),
        };
        let expected = "a list of send, put, get and atomics, or Open MPI's number for them";
        Ok(word | bits.ok_or(expected)?)
    })
}

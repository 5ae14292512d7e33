//! Guessing what a misspelt word was meant to be.

/// The name that the fewest slips would turn into `typed`, if at most `slips_max` would. A slip adds,
/// drops or changes a letter, or swaps two. Letter case, and `_` for `-`, do not count.
pub fn nearest<'n>(
    typed: &[u8],
    names: impl IntoIterator<Item = &'n str>,
    slips_max: usize,
) -> Option<&'n str> {
    let typed = str::from_utf8(typed).ok()?.to_ascii_lowercase().replace('_', "-");
    // Comparing takes time in proportion to both lengths, and a line may be megabytes long.
    let similar = names.into_iter().filter(|name| name.len().abs_diff(typed.len()) <= slips_max);
    let scored = similar.map(|name| (strsim::osa_distance(&typed, name), name));
    scored.min().filter(|(slips, _)| *slips <= slips_max).map(|(_, name)| name)
}

//! Formatting for messages.

use std::fmt::Display;

/// Joins the first `max_count` items with commas, and counts the others: `a, b and 3 more`.
pub fn format_truncated_list<T: Display>(
    items: impl IntoIterator<Item = T>,
    max_count: usize,
) -> String {
    let mut items = items.into_iter();
    let listed: Vec<_> = items.by_ref().take(max_count).map(|item| item.to_string()).collect();
    match items.count() {
        0 => listed.join(", "),
        omitted_count => format!("{} and {omitted_count} more", listed.join(", ")),
    }
}

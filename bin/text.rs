//! Makes text from a server safe to print on a terminal.

/// Spells out control characters, so that stored text can neither command the terminal nor pass for
/// another line.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

//! The ratios as an SVG picture, on a logarithmic scale.

use std::fmt::Write;

const WIDTH: usize = 860;
const LABEL_WIDTH: f64 = 370.0;
const ROW_HEIGHT: usize = 24;
const PIXELS_A_DECADE: f64 = 150.0;
/// Room to the left of parity, for a ratio below it.
const PARITY: f64 = LABEL_WIDTH + 40.0;

pub struct Bar {
    pub name: &'static str,
    pub ratio: f64,
    pub target: f64,
}

fn place(ratio: f64) -> f64 {
    (PARITY + ratio.log10() * PIXELS_A_DECADE).clamp(LABEL_WIDTH, WIDTH as f64 - 50.0).round()
}

pub fn draw(bars: &[Bar]) -> Result<String, std::fmt::Error> {
    let (top, mut svg) = (2 * ROW_HEIGHT, String::new());
    let bottom = top + bars.len() * ROW_HEIGHT;
    let height = bottom + ROW_HEIGHT;
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="{ROW_HEIGHT}">How many times better than PostgreSQL 18. A tick marks the target; an orange bar misses it.</text>"#
    )?;
    for ratio in [1.0, 10.0, 100.0] {
        let (x, y) = (place(ratio), bottom + 15);
        writeln!(svg, r#"<path d="M{x} {top}V{bottom}" stroke="lightgray"/>"#)?;
        writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="middle">{ratio}x</text>"#)?;
    }
    for (Bar { name, ratio, target }, y) in bars.iter().zip((top + 12..).step_by(ROW_HEIGHT)) {
        let (name, end, tick) = (name.replace('`', ""), place(*ratio), place(*target));
        let colour = if ratio >= target { "steelblue" } else { "darkorange" };
        let (text, figure, tick_top) = (y + 4, end.max(tick) + 6.0, y - 10);
        writeln!(
            svg,
            r#"<text x="{LABEL_WIDTH}" y="{text}" text-anchor="end">{name}</text>
<path d="M{PARITY} {y}H{end}" stroke="{colour}" stroke-width="14"/>
<path d="M{tick} {tick_top}v20" stroke="black" stroke-width="2"/>
<text x="{figure}" y="{text}">{ratio:.1}x</text>"#
        )?;
    }
    Ok(svg + "</svg>\n")
}

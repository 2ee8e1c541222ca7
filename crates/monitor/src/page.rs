//! The status page's files, which are built into the program.

/// The page loads nothing from elsewhere, and its script cannot turn text into markup.
pub const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; \
    style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The media type and the text of the file at `path`.
pub fn asset(path: &str) -> Option<(&'static str, &'static str)> {
    Some(match path {
        "/" => ("text/html; charset=utf-8", include_str!("../page/index.html")),
        "/page/style.css" => ("text/css; charset=utf-8", include_str!("../page/style.css")),
        "/page/icon.svg" => ("image/svg+xml", include_str!("../page/icon.svg")),
        "/page/main.js" => (SCRIPT, include_str!("../page/main.js")),
        "/page/dom.js" => (SCRIPT, include_str!("../page/dom.js")),
        "/page/words.js" => (SCRIPT, include_str!("../page/words.js")),
        "/page/panels.js" => (SCRIPT, include_str!("../page/panels.js")),
        "/page/plots.js" => (SCRIPT, include_str!("../page/plots.js")),
        "/page/timelines.js" => (SCRIPT, include_str!("../page/timelines.js")),
        _ => return None,
    })
}

//! The text of a manifest. The build script includes this file too.

pub const FIRST_LINE: &str = "# nemogate blueprint, format 1";

/// Comments aside, this is what `sha256sum` prints, so `sha256sum -c` checks it.
pub fn manifest<'a>(
    name: &str,
    version: &str,
    nemogate: &str,
    files: impl IntoIterator<Item = (&'a str, String)>,
) -> String {
    let hashes: String = files
        .into_iter()
        .map(|(path, hash)| format!("{hash}  {path}\n"))
        .collect();
    format!("{FIRST_LINE}\n# name: {name}\n# version: {version}\n# nemogate: {nemogate}\n{hashes}")
}

//! nemogate with one set-up step broken, for the tests. A copy named `omit-STAGE` leaves that layer
//! out, and one named `fail-STAGE` makes that step fail.

use nemogate::sandbox::stage::faults::{FAILING, OMITTED};

fn main() -> std::process::ExitCode {
    let program = std::env::current_exe().unwrap();
    if let Some((fault, stage)) = program
        .file_name()
        .unwrap()
        .to_str()
        .unwrap()
        .split_once('-')
    {
        let _ = match (fault, serde_json::from_value(stage.into())) {
            ("omit", Ok(stage)) => OMITTED.set(stage),
            ("fail", Ok(stage)) => FAILING.set(stage),
            _ => Ok(()),
        };
    }
    nemogate::cli::main().into()
}

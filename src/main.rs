fn main() -> std::process::ExitCode {
    nemogate::cli::main().into()
}

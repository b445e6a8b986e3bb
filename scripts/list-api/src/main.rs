//! Prints the public items in a file of rustdoc's JSON, as `cargo public-api` does.
//! That command takes much longer to build than the library behind it.

fn main() -> public_api::Result<()> {
    let json = std::env::args().nth(1).expect("usage: list-api FILE");
    print!("{}", public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?);
    Ok(())
}

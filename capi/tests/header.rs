//! The committed header is what cbindgen makes of the source, followed by the inline functions and the
//! macros.

use std::{env, fs, path::Path};

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    config.trailer =
        Some([include_str!("../src/peek.h"), include_str!("../src/macros.h")].join("\n"));
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let path = root.join("include/picache.h");
    if env::var_os("PICACHE_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read(path).unwrap() == generated,
        "picache.h is stale: PICACHE_WRITE_HEADER=1 cargo test -p picache-capi --test header"
    );
}

//! Sets the cfg `has_hooks` on the targets where ae-sim can interpose libc's functions.

use std::env;

fn get_cfg(name: &str) -> String {
    env::var(format!("CARGO_CFG_{name}")).unwrap_or_default()
}

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_hooks)");
    println!("cargo::rerun-if-changed=build.rs");
    let is_glibc = get_cfg("TARGET_OS") == "linux" && get_cfg("TARGET_ENV") == "gnu";
    // The hooks assume that `off_t` and `time_t` have 64 bits.
    let is_64_bit = get_cfg("TARGET_POINTER_WIDTH") == "64";
    // They find libc's own functions with `dlsym`.
    let is_static = get_cfg("TARGET_FEATURE").contains("crt-static");
    // A sanitizer interposes the same functions, and breaks if it is bypassed.
    let has_sanitizer = !get_cfg("SANITIZE").is_empty();
    if is_glibc && is_64_bit && !is_static && !has_sanitizer {
        println!("cargo::rustc-cfg=has_hooks");
    }
}

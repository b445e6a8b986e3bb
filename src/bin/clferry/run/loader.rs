//! Gives a program an OpenCL loader that loads layers, if its usual one does not.
//!
//! The CUDA toolkit's loader ignores `OPENCL_LAYERS`, and often comes first on the library path. The
//! system's ocl-icd then takes its place, with the same drivers in the same order.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use itertools::Itertools;

const LOADER: &CStr = c"libOpenCL.so.1";

/// Returns whether the machine has such a loader. Files that the program needs go into `folder`.
pub fn use_one_with_layers(command: &mut Command, folder: &Path) -> Result<bool> {
    if usual_loader().is_some_and(|usual| loads_layers(&usual)) {
        return Ok(true);
    }
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let places = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
    let mut loaders = places.iter().map(|place| Path::new(place).join(as_path(LOADER)));
    let Some(loader) = loaders.find(|loader| loads_layers(loader)) else { return Ok(false) };

    // Preloading covers linked programs, and the links cover those that open either name.
    for name in ["libOpenCL.so", "libOpenCL.so.1"] {
        symlink(&loader, folder.join(name))?;
    }
    for (variable, own) in [("LD_PRELOAD", &*loader), ("LD_LIBRARY_PATH", folder)] {
        let others = env::var_os(variable).filter(|others| !others.is_empty());
        let all: Vec<_> = [own.into()].into_iter().chain(others).collect::<Vec<OsString>>();
        command.env(variable, all.join(OsStr::new(":")));
    }
    let vendors = folder.join("vendors");
    list_drivers_in(&vendors)?;
    command.env("OCL_ICD_VENDORS", vendors.join("")).env("OCL_ICD_PLATFORM_SORT", "none");
    command.env_remove("OCL_ICD_FILENAMES");
    Ok(true)
}

fn as_path(text: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(text.to_bytes()))
}

/// The file that the dynamic linker finds by the loader's name.
fn usual_loader() -> Option<PathBuf> {
    // SAFETY: loading a loader starts no driver. It stays loaded, so its name stays valid.
    unsafe {
        let library = libc::dlopen(LOADER.as_ptr(), libc::RTLD_LAZY);
        let function = libc::dlsym(library.as_mut()?, c"clGetPlatformIDs".as_ptr());
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &raw mut found) != 0)
            .then(|| as_path(CStr::from_ptr(found.dli_fname)).to_owned())
    }
}

/// A loader can be asked only by starting every driver, so we look for the variable's name in it.
fn loads_layers(loader: &Path) -> bool {
    const NAME: &[u8] = b"OPENCL_LAYERS";
    fs::read(loader).is_ok_and(|bytes| bytes.windows(NAME.len()).any(|part| part == NAME))
}

/// Makes a folder of `.icd` files for ocl-icd, which does not read `OCL_ICD_FILENAMES`. Other loaders
/// take the drivers in that variable first, and then those of the folder.
fn list_drivers_in(vendors: &Path) -> Result<()> {
    let named = env::var_os("OCL_ICD_FILENAMES").unwrap_or_default();
    let usual = env::var_os("OCL_ICD_VENDORS").unwrap_or("/etc/OpenCL/vendors".into());
    let files = fs::read_dir(usual).into_iter().flatten().flatten().map(|entry| entry.path());
    let listed = files
        .filter(|file| file.extension() == Some(OsStr::new("icd")))
        .filter_map(|file| Some(PathBuf::from(fs::read_to_string(file).ok()?.trim())));
    let mut drivers = Vec::new();
    for driver in env::split_paths(&named).chain(listed) {
        if driver.file_name().is_some() && !drivers.iter().contains(&driver) {
            drivers.push(driver);
        }
    }
    // ocl-icd takes the files in the order in which the folder lists them, whatever their names.
    fs::create_dir(vendors)?;
    (0..drivers.len())
        .try_for_each(|number| fs::write(vendors.join(format!("{number}.icd")), ""))?;
    for (entry, driver) in fs::read_dir(vendors)?.zip(drivers) {
        fs::write(entry?.path(), [driver.as_os_str().as_bytes(), b"\n"].concat())?;
    }
    Ok(())
}

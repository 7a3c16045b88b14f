//! What kind of memory lies behind a range of addresses.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::slice;

/// The kernel formats only as much as is read, and most buffers come early in the list.
const READ_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Private and without a file, so only this process can change its pages.
    Anonymous,
    /// Another process can punch a hole in it or truncate it, and nobody is told.
    FileOrShared,
    /// Not mapped, or not readable by the CPU, as a GPU's memory is.
    Inaccessible,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<usize>,
    pub kind: Kind,
    pub is_writable: bool,
}

/// The mappings that cover `range`, whole and in order. A gap comes as an inaccessible one.
pub fn covering(range: &Range<usize>) -> Vec<Mapping> {
    let file = File::open("/proc/self/maps").into_iter();
    let lines = file.flat_map(|file| BufReader::with_capacity(READ_BYTES, file).split(b'\n'));
    select(lines.map_while(|line| parse(&String::from_utf8_lossy(&line.ok()?))), range)
}

fn select(mut all: impl Iterator<Item = Mapping>, range: &Range<usize>) -> Vec<Mapping> {
    let (mut found, mut next) = (Vec::new(), range.start);
    while next < range.end {
        let mapping = all.find(|it| it.range.end > next).filter(|it| it.range.start <= next);
        let mapping = mapping.unwrap_or(Mapping {
            range: next..range.end,
            kind: Kind::Inaccessible,
            is_writable: false,
        });
        next = mapping.range.end;
        found.push(mapping);
    }
    found
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (permissions, inode) = (fields.next()?, fields.nth(2)?);
    let has_no_file = inode == "0" || fields.eq(["/anon_hugepage", "(deleted)"]);
    let kind = match permissions.as_bytes() {
        [b'r', _, _, b'p'] if has_no_file => Kind::Anonymous,
        [b'r', ..] => Kind::FileOrShared,
        _ => Kind::Inaccessible,
    };
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some(Mapping {
        range: address(start)?..address(end)?,
        kind,
        is_writable: permissions.contains('w'),
    })
}

/// Where the program's zeroed static variables begin. The page there is the last of its file's
/// mapping, and holds other variables too, so it stays for as long as the program runs.
pub fn start_of_bss() -> usize {
    unsafe extern "C" fn first(
        program: *mut libc::dl_phdr_info,
        _: usize,
        to: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes the program first, and `to` is the caller's variable.
        unsafe {
            let program = &*program;
            let segments = slice::from_raw_parts(program.dlpi_phdr, program.dlpi_phnum.into());
            let has_bss =
                |it: &&libc::Elf64_Phdr| it.p_type == libc::PT_LOAD && it.p_memsz > it.p_filesz;
            if let Some(data) = segments.iter().find(has_bss) {
                *to.cast() = (program.dlpi_addr + data.p_vaddr + data.p_filesz) as usize;
            }
        }
        1
    }
    let mut address = 0usize;
    // SAFETY: the callback takes this argument.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut address).cast()) };
    address
}

#[cfg(test)]
mod tests {
    use super::Kind::*;
    use super::*;

    const MAPS: &str = "\
        1000-2000 rw-p 00000000 00:00 0                  [heap]
        2000-3000 r--p 00000000 00:00 0
        3000-4000 rw-p 00000000 00:10 77                 /anon_hugepage (deleted)
        4000-5000 rw-s 00000000 00:10 78                 /anon_hugepage (deleted)
        5000-6000 rw-s 00000000 00:01 0                  /SYSV00000000 (deleted)
        6000-7000 rw-p 00000000 00:19 5                  /dev/shm/a b
        7000-8000 ---p 00000000 00:00 0
        9000-a000 rw-p 00000000 00:00 0";

    fn kinds(range: Range<usize>) -> Vec<Kind> {
        let all = MAPS.lines().map(|line| parse(line).unwrap());
        select(all, &range).into_iter().map(|mapping| mapping.kind).collect()
    }

    #[test]
    fn only_private_memory_without_a_file_is_anonymous() {
        assert_eq!(kinds(0x1800..0x4000), [Anonymous; 3]);
        assert_eq!(kinds(0x4000..0x7000), [FileOrShared; 3]);
        assert_eq!(kinds(0x7000..0x7001), [Inaccessible]);
    }

    #[test]
    fn a_gap_is_inaccessible() {
        assert_eq!(kinds(0x8000..0xa000), [Inaccessible]);
        assert_eq!(kinds(0x9000..0xa001), [Anonymous, Inaccessible]);
    }
}

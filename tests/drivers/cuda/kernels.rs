//! Modules, and models of the kernels in `kernels/`. A launch must fit the parameters that the PTX declares,
//! and have threads enough. The PTX's own instructions run only on a real GPU.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};

use half::{bf16, f16};

use crate::memory::Memory;

#[derive(Clone)]
struct Function {
    module: usize,
    name: String,
    /// The bytes of each parameter.
    parameters: Vec<usize>,
}

#[derive(Default)]
pub struct Kernels {
    /// The context and the PTX of each.
    modules: BTreeMap<usize, (usize, String)>,
    functions: BTreeMap<usize, Function>,
}

impl Kernels {
    pub fn live(&self) -> usize {
        self.modules.len()
    }

    pub fn any_in(&self, context: usize) -> bool {
        self.modules.values().any(|module| module.0 == context)
    }
}

#[derive(Clone)]
pub struct Launch {
    name: String,
    /// A reduction's element type, as `clferry.h` numbers it.
    data_type: Option<u32>,
    arguments: Vec<usize>,
    threads: usize,
}

/// Folds the parts of `values`, with these ways to load and store an element, and these operations on a value.
macro_rules! reduce {
    ($launch:expr, $at:expr, $stored:ty, $load:expr, $store:expr, $add:expr, $multiply:expr, $divide:expr) => {{
        let &[values, count, parts, stride, operation] = &$launch.arguments[..] else { panic!() };
        assert!($launch.threads >= count && values.is_multiple_of(size_of::<$stored>()));
        let values =
            $at(values, ((parts - 1) * stride + count) * size_of::<$stored>()).cast::<$stored>();
        for index in 0..count {
            let each = (0..parts).map(|part| $load(unsafe { *values.add(index + part * stride) }));
            let folded = each.reduce(|a, b| match operation {
                11 | 15 => $add(a, b),
                12 => $multiply(a, b),
                13 => a.min(b),
                _ => a.max(b),
            });
            let result =
                if operation == 15 { $divide(folded.unwrap(), parts) } else { folded.unwrap() };
            unsafe { *values.add(index) = $store(result) };
        }
    }};
    ($launch:expr, $at:expr, integer $type:ty) => {
        reduce!(
            $launch,
            $at,
            $type,
            <$type>::from,
            <$type>::from,
            <$type>::wrapping_add,
            <$type>::wrapping_mul,
            |_, _| panic!()
        )
    };
    ($launch:expr, $at:expr, $stored:ty, $value:ty, $store:expr) => {
        reduce!(
            $launch,
            $at,
            $stored,
            <$value>::from,
            $store,
            |a, b| a + b,
            |a, b| a * b,
            |sum, parts| sum / parts as $value
        )
    };
}

impl Launch {
    pub fn pointers(&self) -> impl Iterator<Item = usize> {
        self.arguments.iter().copied()
    }

    pub fn run(&self, memory: &Memory, gpu: i32) {
        let at = |address, len| memory.resolve(address, len, gpu) as *mut u8;
        match (&*self.name, self.data_type) {
            ("move_rows", _) => self.move_rows(at),
            ("move_pieces", _) => self.move_pieces(at),
            ("reduce", Some(1)) => reduce!(self, at, integer i32),
            ("reduce", Some(2)) => reduce!(self, at, integer u32),
            ("reduce", Some(3)) => reduce!(self, at, integer i64),
            ("reduce", Some(4)) => reduce!(self, at, integer u64),
            ("reduce", Some(5)) => reduce!(self, at, f32, f32, f32::from),
            ("reduce", Some(6)) => reduce!(self, at, f64, f64, f64::from),
            ("reduce", Some(7)) => reduce!(self, at, f16, f32, f16::from_f32),
            ("reduce", Some(8)) => reduce!(self, at, bf16, f32, bf16::from_f32),
            other => panic!("there is no model of {other:?}"),
        }
    }

    fn move_rows(&self, at: impl Fn(usize, usize) -> *mut u8) {
        let (&[lanes, count, width, height, longest], ends) =
            self.arguments.split_first_chunk().unwrap();
        assert!(self.threads >= count * lanes);
        for row in 0..count / width.div_ceil(longest) {
            let [from, to] = [&ends[..4], &ends[4..]].map(|end| {
                at(end[0] + end[1] + row % height * end[2] + row / height * end[3], width)
            });
            unsafe { to.copy_from_nonoverlapping(from, width) };
        }
    }

    fn move_pieces(&self, at: impl Fn(usize, usize) -> *mut u8) {
        let (&[packed, unpack, lanes, count, table, first], buffers) =
            self.arguments.split_first_chunk().unwrap();
        assert!(self.threads >= count * lanes);
        for entry in first..first + count {
            let [place, rest] = unsafe { *at(table + 16 * entry, 16).cast::<[usize; 2]>() };
            let (offset, len) = (rest & 0xffff_ffff, rest >> 32);
            let ends =
                [at(buffers[place >> 56] + (place << 8 >> 8), len), at(packed + offset, len)];
            unsafe { ends[1 - unpack].copy_from_nonoverlapping(ends[unpack], len) };
        }
    }
}

driver! {
    fn cuModuleLoadData(state, module: *mut usize, ptx: *const c_char) {
        *module = state.handle();
        state.kernels.modules.insert(*module, (state.contexts.current(), CStr::from_ptr(ptx).to_str().unwrap().into()));
    }
    fn cuModuleUnload(state, module: usize) {
        assert_eq!(state.kernels.modules.remove(&module).unwrap().0, state.contexts.current());
    }
    fn cuModuleGetFunction(state, function: *mut usize, module: usize, name: *const c_char) {
        let name = CStr::from_ptr(name).to_str().unwrap().to_owned();
        let Some((_, rest)) = state.kernels.modules[&module].1.split_once(&format!(".entry {name}(")) else { return 500 };
        let declarations = rest.split(')').next().unwrap().split(',');
        let parameters = declarations.map(|text| if text.contains(".u64") { 8 } else { 4 }).collect();
        *function = state.handle();
        state.kernels.functions.insert(*function, Function { module, name, parameters });
    }
    fn cuLaunchKernel(state, function: usize, blocks: u32, _y: u32, _z: u32, threads: u32, _rows: u32, _slices: u32,
        _shared: u32, stream: usize, values: *const *const u8, _extra: usize) {
        let Function { module, name, parameters } = state.kernels.functions[&function].clone();
        let (context, ptx) = &state.kernels.modules[&module];
        assert_eq!(*context, state.contexts.current(), "the kernel's context is current");
        let read = |(index, &size): (usize, &usize)| match size {
            8 => *(*values.add(index)).cast::<usize>(),
            _ => *(*values.add(index)).cast::<u32>() as usize,
        };
        let launch = Launch {
            name,
            data_type: ptx.lines().next().unwrap().split_once("-DTYPE=").map(|(_, rest)| rest[..1].parse().unwrap()),
            arguments: parameters.iter().enumerate().map(read).collect(),
            threads: blocks as usize * threads as usize,
        };
        state.launch(stream, launch);
    }
}

//! Whether work reads some memory or writes it.

/// What work does to the memory that is named beside this value. A source is read, and a destination
/// is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
#[doc(hidden)]
pub enum Direction {
    #[default]
    Read,
    Write,
}

#[doc(hidden)]
impl Direction {
    /// In the order of a move's ends.
    pub const BOTH: [Self; 2] = [Self::Read, Self::Write];

    pub fn is_write(self) -> bool {
        self == Self::Write
    }

    /// The place of such an end in a pair of a source and a destination.
    pub fn index(self) -> usize {
        self as usize
    }

    pub fn opposite(self) -> Self {
        match self {
            Self::Read => Self::Write,
            Self::Write => Self::Read,
        }
    }

    /// The source and the destination of a copy that treats `end` in this way.
    pub fn source_first<T>(self, end: T, other: T) -> [T; 2] {
        match self {
            Self::Read => [end, other],
            Self::Write => [other, end],
        }
    }

    /// Whether two uses of the same bytes must not run at once.
    pub fn conflicts_with(self, other: Self) -> bool {
        self.is_write() || other.is_write()
    }
}

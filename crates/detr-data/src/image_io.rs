//! Decoding image files to 8-bit RGB, with their EXIF orientation applied.

use crate::error::{Error, Result};
use crate::files::has_extension;
use detr_core::Size;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

/// The maximum number of pixels in an image file: 2^28, or 268 million.
pub const MAX_PIXEL_COUNT: usize = 1 << 28;

/// The maximum size of an image file: 2 GiB.
const MAX_FILE_BYTES: u64 = 2 << 30;
/// Nearly every header ends within this many bytes.
const HEADER_BYTES: u64 = 96 << 10;

const SUPPORTED_EXTENSIONS: &[&str] =
    &["jpg", "png", "jpeg", "webp", "bmp", "tif", "tiff", "jfif", "jpe", "mpo", "apng"];
const UNSUPPORTED_EXTENSIONS: &[&str] = &[
    "arw", "avif", "cr2", "cr3", "dcm", "dng", "exr", "gif", "hdr", "heic", "heif", "j2k", "jp2",
    "jxl", "nef", "pbm", "pfm", "pgm", "pnm", "ppm", "qoi", "tga",
];

/// Returns the size of `image`.
pub fn get_image_size(image: &RgbImage) -> Size {
    Size::new(image.width() as usize, image.height() as usize)
}

/// Whether a file's extension is that of an image format. That includes formats which
/// [`read_picture`] rejects, so that such files are reported instead of skipped.
pub fn has_image_extension(path: &Path) -> bool {
    has_supported_extension(path) || has_extension(path, UNSUPPORTED_EXTENSIONS)
}

/// Whether a file's extension is that of a format which [`read_picture`] decodes.
pub(crate) fn has_supported_extension(path: &Path) -> bool {
    has_extension(path, SUPPORTED_EXTENSIONS)
}

/// Reads an image: decodes a JPEG, PNG, WebP, BMP or TIFF file to 8-bit RGB, and applies its EXIF
/// orientation.
#[doc(alias("read_image", "load_image"))]
pub fn read_picture(path: impl AsRef<Path>) -> Result<RgbImage> {
    decode_image(path.as_ref()).map(DynamicImage::into_rgb8)
}

/// Like [`read_picture`], but keeps the file's channels and bit depth.
pub(crate) fn decode_image(path: &Path) -> Result<DynamicImage> {
    let read = || -> DecodeResult<_> {
        let (mut file, format) = open_file(path)?;
        if format != ImageFormat::Jpeg {
            return Header::read(file, format)?.decode();
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let header = Header::read(Cursor::new(&bytes), format)?;
        if is_truncated_jpeg(&bytes) {
            return Err("the JPEG file is truncated".into());
        }
        header.decode()
    };
    read().map_err(|error| Error::file(path, error))
}

/// Returns the size of the image that [`read_picture`] would return, from the file's header alone.
pub fn read_image_size(path: &Path) -> Result<Size> {
    let read = || -> DecodeResult<_> {
        let (mut file, format) = open_file(path)?;
        // The JPEG decoder buffers its whole input, so it is first given only a prefix.
        if format == ImageFormat::Jpeg {
            let mut prefix = Vec::new();
            file.by_ref().take(HEADER_BYTES).read_to_end(&mut prefix)?;
            if let Ok(header) = Header::read(Cursor::new(prefix), format) {
                return header.get_size();
            }
            file.rewind()?;
        }
        Header::read(file, format)?.get_size()
    };
    read().map_err(|error| Error::file(path, error))
}

type DecodeResult<T> = Result<T, Box<dyn std::error::Error>>;

/// Opens an image file, and identifies its format by its first bytes.
fn open_file(path: &Path) -> DecodeResult<(BufReader<File>, ImageFormat)> {
    let mut file = BufReader::new(File::open(path)?);
    if file.get_ref().metadata()?.len() > MAX_FILE_BYTES {
        return Err("is larger than the limit of 2 GiB".into());
    }
    match image::guess_format(file.fill_buf()?) {
        Ok(format) if format.reading_enabled() => Ok((file, format)),
        _ => Err("is not a JPEG, PNG, WebP, BMP or TIFF image; convert it to one of these".into()),
    }
}

/// An image whose header has been read, and whose pixels have not.
struct Header<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
}

impl<'a> Header<'a> {
    fn read(reader: impl BufRead + Seek + 'a, format: ImageFormat) -> DecodeResult<Self> {
        let mut decoder = ImageReader::with_format(reader, format).into_decoder()?;
        // WebP files come with and without the prefix that EXIF has in a JPEG.
        let exif = decoder.exif_metadata()?.unwrap_or_default();
        let orientation = match exif.strip_prefix(b"Exif\0\0") {
            Some(chunk) => Orientation::from_exif_chunk(chunk).unwrap_or(Orientation::NoTransforms),
            None => decoder.orientation()?,
        };
        Ok(Self { decoder: Box::new(decoder), orientation })
    }

    /// Returns the size after orientation, or an error if the pixel count is out of range.
    fn get_size(&self) -> DecodeResult<Size> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (width, height) = self.decoder.dimensions();
        let stored_size = Size::new(width as usize, height as usize);
        if !(1..=MAX_PIXEL_COUNT).contains(&stored_size.area()) {
            return Err(
                format!("has {stored_size} pixels, but must have 1 to {MAX_PIXEL_COUNT}").into()
            );
        }
        let is_transposed =
            matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_transposed {
            Size::new(stored_size.height, stored_size.width)
        } else {
            stored_size
        })
    }

    fn decode(self) -> DecodeResult<DynamicImage> {
        self.get_size()?;
        let mut image = DynamicImage::from_decoder(self.decoder)?;
        image.apply_orientation(self.orientation);
        Ok(image)
    }
}

/// The JPEG decoder accepts truncated files, so this looks for the end-of-image marker.
/// The search starts at the scan, because a thumbnail before it has such a marker of its own.
fn is_truncated_jpeg(bytes: &[u8]) -> bool {
    let Some(mut remainder) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    while let [0xff, 0xc0..=0xd9 | 0xdb..=0xfe, high, low, ..] = *remainder {
        remainder =
            remainder.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !remainder.windows(2).rev().any(|marker| marker == b"\xff\xd9")
}

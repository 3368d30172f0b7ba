//! An image decodes to the same pixels in every format, bit depth and orientation.

use detr_core::Size;
use detr_data::{RgbImage, read_image_size, read_picture};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat};

fn create_image() -> RgbImage {
    RgbImage::from_fn(48, 32, |x, y| [5 * x as u8, 7 * y as u8, 90].into())
}

#[test]
fn bit_depth_alpha_and_extension_do_not_affect_pixels() {
    let (directory, original) = (tempfile::tempdir().unwrap(), DynamicImage::from(create_image()));
    let variants = [
        (original.to_rgb16().into(), ImageFormat::Png),
        (original.to_rgba8().into(), ImageFormat::WebP),
        (original.to_rgb16().into(), ImageFormat::Tiff),
        (original.to_rgba8().into(), ImageFormat::Tiff),
        (original, ImageFormat::Bmp),
    ];
    for (variant, format) in variants {
        let path = directory.path().join("image.JPG");
        DynamicImage::save_with_format(&variant, &path, format).unwrap();
        assert_eq!(read_picture(&path).unwrap(), create_image());
    }
}

#[test]
fn exif_orientation_is_applied_and_truncated_jpeg_is_rejected() {
    let (file, mut bytes) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
    let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 100);
    // One entry: orientation 6, a rotation by 90 degrees clockwise.
    encoder
        .set_exif_metadata(
            b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0".into(),
        )
        .unwrap();
    encoder.encode_image(&image::imageops::rotate270(&create_image())).unwrap();
    std::fs::write(&file, &bytes).unwrap();
    assert_eq!(read_image_size(file.path()).unwrap(), Size::new(48, 32));
    assert!(
        read_picture(&file)
            .unwrap()
            .iter()
            .zip(create_image().iter())
            .all(|(actual, &expected)| actual.abs_diff(expected) < 8)
    );

    std::fs::write(&file, &bytes[..bytes.len() - 50]).unwrap();
    assert!(read_picture(&file).unwrap_err().to_string().contains("truncated"));
}

#[test]
fn pixel_count_above_the_limit_is_rejected_before_decoding() {
    let (file, mut bytes) =
        (tempfile::NamedTempFile::new().unwrap(), std::io::Cursor::new(Vec::new()));
    create_image().write_to(&mut bytes, ImageFormat::Bmp).unwrap();
    bytes.get_mut()[18..26].copy_from_slice(&[60_000u32.to_le_bytes(); 2].concat());
    std::fs::write(&file, bytes.get_ref()).unwrap();
    assert!(read_picture(&file).unwrap_err().to_string().contains("60000x60000"));
}

#[test]
fn every_jpeg_orientation_and_colour_type_is_decoded() {
    use image::imageops::{flip_horizontal, flip_vertical, rotate90, rotate180, rotate270};
    use jpeg_encoder::{ColorType, Encoder};
    let (file, original) = (tempfile::NamedTempFile::new().unwrap(), create_image());
    let transformed = [
        flip_horizontal(&original),
        rotate180(&original),
        flip_vertical(&original),
        flip_vertical(&rotate270(&original)),
        rotate270(&original),
        flip_vertical(&rotate90(&original)),
        rotate90(&original),
    ];
    let cmyk_values: Vec<_> =
        original.pixels().flat_map(|&image::Rgb([r, g, b])| [!r, !g, !b, 0]).collect();
    let variants =
        (2..).zip(&transformed).map(|(orientation, stored)| (orientation, stored, ColorType::Rgb));
    for (orientation, stored, colour_type) in variants.chain([(1, &original, ColorType::Cmyk)]) {
        let mut encoder = Encoder::new_file(&file, 100).unwrap();
        encoder.set_progressive(orientation % 2 == 0);
        let exif = [
            b"Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0",
            &[orientation, 0, 0, 0, 0, 0, 0][..],
        ];
        encoder.add_app_segment(1, exif.concat()).unwrap();
        let values = if colour_type == ColorType::Cmyk { &cmyk_values } else { stored.as_raw() };
        encoder.encode(values, stored.width() as u16, stored.height() as u16, colour_type).unwrap();
        let actual = read_picture(&file).unwrap();
        assert_eq!(actual.dimensions(), original.dimensions());
        assert!(
            actual
                .iter()
                .zip(original.iter())
                .all(|(actual, &expected)| actual.abs_diff(expected) < 8),
            "{orientation}"
        );
    }
}

#[test]
fn greyscale_and_indexed_images_are_converted_to_rgb() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (colour_type, expected) in [
        (png::ColorType::Grayscale, [0, 0, 0, 1, 1, 1]),
        (png::ColorType::Indexed, [9, 8, 7, 6, 5, 4]),
    ] {
        let mut encoder = png::Encoder::new(std::fs::File::create(&file).unwrap(), 2, 1);
        encoder.set_color(colour_type);
        if colour_type == png::ColorType::Indexed {
            encoder.set_palette(&expected[..]);
        }
        encoder.write_header().unwrap().write_image_data(&[0, 1]).unwrap();
        assert_eq!(read_picture(&file).unwrap().into_raw(), expected);
    }
}

#[test]
fn webp_orientation_is_applied_with_or_without_the_exif_prefix() {
    for prefix in [&b""[..], b"Exif\0\0"] {
        let (file, stored) =
            (tempfile::NamedTempFile::new().unwrap(), image::imageops::rotate180(&create_image()));
        let mut encoder = image::codecs::webp::WebPEncoder::new_lossless(file.as_file());
        let exif = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x03\0\0\0\0\0\0";
        encoder.set_exif_metadata([prefix, exif].concat()).unwrap();
        encoder.write_image(&stored, 48, 32, image::ExtendedColorType::Rgb8).unwrap();
        assert_eq!(read_picture(&file).unwrap(), create_image());
    }
}

#[test]
fn tiff_orientation_tag_is_applied() {
    // Width, height, bits, no compression, grey, strip offset, orientation, strip length.
    let tags = [(256, 2), (257, 1), (258, 8), (259, 1), (262, 1), (273, 8), (274, 8), (279, 2u16)];
    let mut bytes = b"II\x2a\0\x0a\0\0\0\x01\x02\x08\0".to_vec();
    for (tag, value) in tags {
        bytes.extend([tag, 3, 1, 0, value, 0].map(u16::to_le_bytes).as_flattened());
    }
    bytes.extend([0; 4]);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    assert_eq!(read_image_size(file.path()).unwrap(), Size::new(1, 2));
    assert_eq!(read_picture(&file).unwrap().into_raw(), [2, 2, 2, 1, 1, 1]);
}

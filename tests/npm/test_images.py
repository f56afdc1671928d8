import torch


def test_pixels_go_to_a_tensor_and_back(project):
    pixels = torch.randint(256, (3, 5, 4), dtype=torch.uint8)
    floats = torch.rand(3, 3, 5) * 1.4 - 0.2
    levels = floats.mul(255).add(0.5).clamp(0, 255).byte()  # as torchvision's save_image rounds
    opaque = torch.full((1, 3, 5), 255)
    script = """
        const image = { data: new Uint8ClampedArray(pixels), width: 5, height: 3 };
        const rgba = torch.from_image_data(image, "RGBA"), x = torch.tensor(floats, { requires_grad: true });
        assert.deepEqual([rgba.dtype, await rgba.tolist()], ["uint8", planes]);
        assert.deepEqual(await torch.from_image_data(image).tolist(), planes.slice(0, 3));
        assert.deepEqual(await torch.to_image_data(rgba), image);
        assert.deepEqual([...(await torch.to_image_data(x)).data], coloured);
        assert.deepEqual([...(await torch.to_image_data(x.index(1))).data], grey);
        assert.throws(() => torch.from_image_data({ ...image, width: 4 }), /needs 48 bytes/);
        await assert.rejects(torch.to_image_data(x.permute(2, 0, 1)), /1, 3 or 4 channels/);
        await assert.rejects(torch.to_image_data(rgba.long()), /not int64/);
    """
    project.run(
        script,
        pixels=pixels.flatten().tolist(),
        planes=pixels.permute(2, 0, 1).tolist(),
        floats=floats.tolist(),
        coloured=torch.cat([levels, opaque]).permute(1, 2, 0).flatten().tolist(),
        grey=torch.cat([levels[[1, 1, 1]], opaque]).permute(1, 2, 0).flatten().tolist(),
    )


def test_a_canvas_is_inverted(project, page):
    site = project.folder / "canvas"
    site.mkdir()
    (site / "index.html").write_text("")
    (site / "source.js").write_text('export * from "anygpu";')
    project.shell(
        "npx", "esbuild", "canvas/source.js", "--bundle", "--format=esm", "--outfile=canvas/torch.js"
    )
    with page.showing(site):
        inverted = page.run("""
            const torch = await import("./torch.js"), canvas = new OffscreenCanvas(2, 1).getContext("2d");
            await torch.init();
            canvas.fillStyle = "rgb(10 20 30)";
            canvas.fillRect(0, 0, 1, 1);
            const x = torch.from_image_data(canvas.getImageData(0, 0, 2, 1));
            canvas.putImageData(await torch.to_image_data(torch.ones([]).sub(x.div(255))), 0, 0);
            return [...canvas.getImageData(0, 0, 2, 1).data];
        """)
    assert inverted == [245, 235, 225, 255, 255, 255, 255, 255]

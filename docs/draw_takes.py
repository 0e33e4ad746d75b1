"""Draw the README's moving picture and the picture of a retake, from nano's own videos."""

from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw

from mev_wan import Event, Timeline, generate, read_timeline
from mev_wan.data import read_video
from mev_wan.toy import world
from mev_wan.toy.filmstrip import FONT, INK, MARGIN, PAPER, Row, draw_filmstrip, draw_timeline

WIDTH, SIDE = 860, 224
captions = "the red ball moves left", "the blue ball moves up", "the yellow ball moves right"
timeline = Timeline(world.PROMPT, list(map(Event, captions, (0, 0.75, 1.5), (0.75, 1.5, 49 / 16))))

with TemporaryDirectory() as scratch:
    flat = generate(timeline, f"{scratch}/flat.mp4", model="nano", flat=True)
    take = generate(timeline, f"{scratch}/take.mp4", model="nano")
    retake = generate(f"{scratch}/take.json", f"{scratch}/retake.mp4", redo=2, caption="the green ball moves up")
    rows = Row("The take", timeline, take), Row("--redo 2", read_timeline(f"{scratch}/retake.json"), retake)
    draw_filmstrip(Path(__file__).with_name("retake.png"), rows)
    videos = {"one prompt that lists the events": read_video(flat), "the timeline": read_video(take)}

pictures = []
for index in range(world.NUM_FRAMES):
    pictures.append(picture := Image.new("RGB", (WIDTH + 2 * MARGIN, SIDE + 130), PAPER))
    draw, now = ImageDraw.Draw(picture), MARGIN + WIDTH * (index + 0.5) / world.NUM_FRAMES
    draw_timeline(draw, timeline, SIDE + 58, WIDTH)
    draw.line((now, SIDE + 76, now, SIDE + 118), "white", 3)
    for centre, (title, frames) in zip((300, 592), videos.items(), strict=True):
        draw.text((centre, 22), title, INK, FONT, anchor="mm")
        picture.paste(
            Image.fromarray(frames[index]).resize((SIDE, SIDE), Image.Resampling.NEAREST), (centre - SIDE // 2, 42)
        )
pictures[0].save(
    Path(__file__).with_name("timeline.gif"), save_all=True, append_images=pictures[1:], duration=100, loop=0
)

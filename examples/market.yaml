prompt: A street market at dawn, in one continuous handheld shot
events:
  - {caption: A vendor rolls up the shutter of her stall, start: 0, end: 2}
  - {caption: She stacks oranges into a pyramid, start: 2, end: 5}
  - {caption: A tram passes behind her, start: 3.5, end: 6}
  - {caption: 'She chalks "$2 a bag, $5 for three" on a slate, wipes her hands on her apron, and looks up the street for her first customer', start: 7.5, end: 10}

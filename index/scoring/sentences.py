"""The bank's sentences: what videos commonly show, written for this project by a language model.

None is a caption of a benchmark that the docs report on. Any edit makes a new version of the bank.
"""

_LINES = """\
a man in a suit speaks to the camera from behind a desk
a woman explains something while looking into the camera
two men sit on a sofa and have a conversation
a host asks a guest questions in front of a studio audience
a reporter with a microphone stands outside a building
a newsreader presents the evening headlines
a panel of commentators argues about an election
a president addresses journalists from a lectern
protesters march down a street with banners
a weather forecaster points at a map
an elderly man remembers his youth in a documentary
a young woman records a vlog in her bedroom
a comedian tells jokes and the audience laughs
an actress poses for photographers on a red carpet
a winner accepts a trophy and thanks everyone
a professor lectures to a hall full of students
a hand writes equations on a whiteboard
a slide with bullet points while a narrator talks
someone clicks through the menus of a computer program
a website is scrolled on a screen
white titles appear on a black background
the closing credits roll
a company logo spins into view
a series of photographs is shown with music
a countdown of the ten best films
a diagram shows how the human heart works
a scientist pours a liquid into a test tube
a surgeon operates on a patient
a nurse talks with a sick woman in a hospital bed
business people hold a meeting around a table
a graph of share prices goes up and down
a priest preaches in a church
a lawyer questions a witness in a courtroom
police officers arrest a suspect beside a car
firefighters spray water on a burning house
soldiers fire their rifles in a ruined town
a tank rolls across a field
fighter jets fly in formation
flood water runs through a village
security camera footage of a robbery
a cook stirs a sauce in a pan on the stove
hands chop onions on a wooden board
a woman mixes flour and eggs in a glass bowl
meat sizzles on a barbecue
someone adds spices to a boiling pot
a chef arranges a finished dish on a plate
a baker decorates a cake with cream
a tray goes into the oven
a man tastes street food and gives his opinion
a bartender pours a drink over ice
a family eats dinner together
the ingredients of a recipe are laid out on a counter
noodles and vegetables are fried in a wok
a lady in an apron presents a cookery programme
a girl brushes eye shadow onto her eyelid
a woman shows her favourite beauty products
a hairdresser curls and pins long hair
someone paints their fingernails
models in long dresses walk along a catwalk
a teenager tries on outfits in front of a mirror
hands fold a sheet of coloured paper into a shape
an artist sketches a face with a pencil
a woman sews fabric on a machine
a carpenter saws and sands a plank
a man fixes wires with a screwdriver
workers assemble parts on a factory line
an excavator digs at a building site
a gardener plants seedlings in the soil
a farmer drives a tractor through the crops
someone unboxes a new gadget on a table
a reviewer compares two smartphones
a close view of a laptop and its keyboard
a small robot moves across the floor
a child plays with dolls and plastic toys
hands open a surprise package of toy figures
a salesperson demonstrates a pushchair
a commercial for a household product
a sports car speeds along a winding road
a presenter describes the features of a new vehicle
the dashboard and seats inside a car
a mechanic works under the bonnet
racing cars overtake each other on a circuit
a truck drives through deep mud
two cars crash at a junction
the road ahead seen through a windscreen
a rider does tricks on a motorbike
heavy traffic on a motorway
a train pulls into a station
a passenger plane takes off from a runway
a helicopter hovers over the city
a ship sails on the open sea
a rocket lifts off in a cloud of smoke
astronauts float inside a space station
planets and stars drift through the galaxy
a footballer scores a goal and celebrates with his team
a tall player leaps to the basket and scores
a quarterback throws a long pass
a batter hits the ball and runs
a cricketer bowls to the batsman
two players rally on a tennis court
a fast game of table tennis
a badminton match in a sports hall
women play volleyball
a golfer swings on the fairway
ice hockey players chase the puck
boxers trade punches in the ring
a martial artist practises kicks
sprinters race around a running track
a gymnast performs flips
swimmers race in a pool
a surfer rides a big wave
a skier comes down a snowy slope
a skateboarder falls off a ramp
cyclists ride up a mountain road
a muscular man lifts weights
an instructor leads a yoga class
fans cheer in a packed stadium
an athlete is interviewed after the game
highlights of a match with commentary
a climber hangs from a cliff
a man catches a fish from a boat
a hunter aims a gun in the woods
people ride horses across a meadow
a rock band plays a loud concert under coloured lights
a woman sings a ballad into a microphone
a child sings for the judges of a contest
a rapper performs in a music video
a man strums an acoustic guitar and sings
fingers move over the keys of a piano
an orchestra performs in a concert hall
a group of girls dance in step
a couple dances in a ballroom
people dance at a party in a nightclub
dancers in traditional costumes at a festival
the lyrics of a song appear over a picture
contestants compete in a television game show
actors perform a play on a stage
a man and a woman argue in a scene from a drama
two lovers embrace and kiss
a woman weeps while a friend comforts her
a bride and groom at their wedding
men fight in an action film
a superhero battles a monster
a frightened person creeps through a dark corridor
warriors with swords in a historical epic
a preview of a science fiction movie
friends joke around in a sitcom
an old black and white recording of people
a scene from an Indian film
a Korean television series with subtitles
a man talks on the telephone
two people talk while riding in a car
cartoon animals talk to each other
anime characters fight with magic powers
an animated girl speaks with her friends
a colourful nursery rhyme animation for children
a computer animated film about a family
a cartoon under the sea
puppets sing and talk
an animation teaches numbers and colours
a player explores a world made of blocks
gameplay of a first person shooter
a gamer comments on the level that he is playing
a character jumps over obstacles in a platform game
monsters take turns to attack in a role playing game
a racing game on a console
someone chooses options in the menu of a game
a simulated football match in a video game
a puppy runs around the garden
a kitten plays on the carpet
a woman strokes and feeds her pet
lions hunt on the savannah
monkeys climb in the trees
a bird sits on a branch
colourful fish swim around a coral reef
a snake slides through the grass
an insect crawls over a leaf
cows and sheep graze on a farm
visitors look at animals in a zoo
a hamster in a cage
a baby giggles in its mother's arms
children run around a playground
pupils sit at their desks at school
a boy talks excitedly to his parents
teenagers play a prank on a stranger
a compilation of funny accidents
a crowd of people walks through a market
passers-by are asked questions on the pavement
tourists visit an ancient temple
a traveller shows the sights of a foreign city
skyscrapers seen from the air
a tour of the rooms of a house
holidaymakers relax on a sandy beach
waves break against the rocks
a river flows through a green valley
hikers walk along a forest path
clouds move over snowy peaks
the sun sets behind the trees
a volcano erupts
flowers sway in the wind
city lights at night
people ride a roller coaster
friends sit around a campfire
a person opens a cupboard and takes something out
someone walks into a room and switches on the light
a person sits down on a chair and reads
a man drinks from a mug in the kitchen
a woman folds laundry on the bed
someone sweeps the floor
a person puts on a coat and shoes
a man lies asleep under a blanket
somebody washes their hands at a sink
a person watches television on the couch
someone carries a box up the stairs
a woman works at a computer in an office
a customer pays at the counter of a shop
a man says a few words
a woman is speaking
some people are chatting together
a group of people standing together
a person is showing how to do something
someone is describing an object
a man with glasses gives advice
a blonde woman smiles
a bald man with a beard shouts
a girl in a pink dress
a man in a black jacket walks outside
a lady in a blue top sits and listens
a guy in a cap laughs with his friends
an old woman tells a story
a voice talks over some pictures
a clip from a television show
a music video
a news report about a recent event
a sports team is playing
a person is preparing a meal
a vehicle is moving
an animal in the wild
kids are having fun
someone is singing a song
a performance in front of an audience
a famous person is being discussed
a person holds something in their hand
a beautiful landscape
words on a screen
a man talks about politics on a news channel
a woman interviews a man about his work
two women chat on a morning show
several people discuss a topic in a studio
a man gives a talk on a stage with slides behind him
a speaker at a conference explains an idea
a candidate campaigns before his supporters
a man in a tie answers questions from the press
a newswoman reports on a crime
a story about celebrities and their private lives
a sports presenter analyses last night's result
a man sits in his room and talks to his viewers
a young man reacts to a video on the internet
a woman gives tips about health and diet
a doctor explains the symptoms of an illness
an expert talks about money and business
a teacher solves a maths problem step by step
a narrator explains how a machine works
a documentary about history and war
a film about the earth and its climate
a tutorial on how to edit pictures with software
somebody types text into a search box
a person taps the screen of a mobile phone
a man points at the parts of a camera
someone connects cables to a circuit board
a person tries out a home experiment with bottles
an advertisement with a phone number and a web address
a list of facts is displayed with images
a map of the world with countries marked
still pictures of men and women one after another
a woman is cooking in her kitchen
a man is cooking and explaining the recipe
someone puts food into a bowl and mixes it
a person slices meat with a knife
oil is heated in a frying pan
someone kneads and rolls out dough
a person peels potatoes
water is poured into a saucepan
rice and curry are served
two people cook together and chat
a woman bites into a sandwich
people eat and drink in a restaurant
fruit is put into a blender
a delicious dessert in close-up
a woman applies foundation to her face with a sponge
a girl puts on lipstick
a woman talks about her hair
a man gets a haircut
someone rubs cream into their skin
a fashion show with music
a person cuts and glues card for a craft
someone makes a paper plane
a child draws with crayons
a person shapes modelling clay
toy cars and trains are pushed along a track
somebody builds with plastic bricks
a man reviews a car and takes it for a drive
a black car is parked in a showroom
a white car drives down the street
a man at the wheel talks about driving
an engine is revved
a car chase with the police
a jeep drives off road through the desert
a man pumps up a bicycle tyre
people board a bus
a speedboat crosses a lake
the cockpit of an aircraft
men are playing football on a pitch
a goalkeeper dives to save a shot
men are playing basketball in an arena
a player is tackled by the other team
a pitcher throws a baseball
a rugby player runs with the ball
wrestlers fight while the crowd roars
a referee stops a fight
a coach shows how to hit the ball
people run a marathon
a woman does a workout on the floor
an athlete jumps over a bar
a figure skater spins on the ice
a man jumps into the water
a diver swims under water
someone jumps from a plane with a parachute
people do dangerous stunts
a slow motion replay of a great shot
a man is singing on a stage
a girl sings and the judges are amazed
a boy performs on a talent show
judges give their comments to a contestant
a choir sings together
a pop group sings and dances
a drummer plays a solo
a woman plays the violin
musicians record a song in a studio
a crowd waves and claps at a music festival
a man and a woman sing a duet
a man dances in the street
women dance in bright clothes
children dance and sing
a romantic song with scenes of a couple
a disc jockey plays electronic music
a man and a woman are talking in a room
two men are talking outdoors
two girls talk and laugh
a man yells angrily at another man
a mother speaks to her daughter
a father plays with his son
a couple walks hand in hand
a man and a woman lie in bed
people sit at a table and talk
a group of young people hang out
a man runs away from someone
a man points a pistol at someone
a building explodes in flames
a knight rides into battle
a spaceship flies past a planet
zombies attack in a horror film
a trailer introduces the characters of a new film
a funny sketch with people in costumes
behind the scenes of a film shoot
an actor talks about his latest role
people speak in a foreign language
a Chinese costume drama
a Japanese variety show
a soap opera in Spanish
a cartoon boy and girl go on an adventure
a cartoon cat chases a mouse
animated ponies sing a song
a princess in an animated fairy tale
cartoon vehicles drive along a road
an animated man explains something
a cartoon creature flies through the sky
a scene from a Japanese animation
a children's programme with a dancing bear
a stop motion film with toy figures
simple drawings illustrate a story
a three dimensional model rotates
a video game character runs through a level
two fighters battle in an arcade game
a player builds a house in a computer game
friends play an online game and shout
soldiers shoot enemies in a war game
a man steals a car in an open world game
an old video game with pixel graphics
a strategy game seen from above
a hero swings a sword at a dragon in a game
a game is played on a tablet
a review of a new video game
people play cards at a table
a dog does tricks for its owner
dogs bark and play together
a cat jumps onto the furniture
funny clips of pets
a horse gallops in a paddock
elephants walk to a water hole
a tiger attacks its prey
a bear catches salmon in a stream
sharks and whales in the ocean
a parrot imitates speech
ducks and chickens in a yard
a spider spins its web
a crocodile lies on a river bank
a keeper holds a small animal
a baby crawls across the floor
a little girl talks to the camera
a little boy rides a scooter
children splash in a paddling pool
students talk in a school corridor
a birthday party with balloons
graduates throw their caps in the air
a parade passes through the town
people pray together
refugees wait in a camp
villagers carry water along a dirt road
rescuers search the rubble after an earthquake
a tornado approaches a town
an ambulance arrives at an accident
troops march in uniform
a man shoots at targets on a range
leaders shake hands at a summit
members of parliament debate a law
people wait at an airport
shoppers browse the shelves of a supermarket
a busy street in a big city
a quiet village in the countryside
a hotel with a swimming pool
a castle on a hill
a bridge over a wide river
a tropical island with palm trees
a waterfall in the jungle
sand dunes under a blue sky
rain falls on a window
snow covers the trees and roads
fireworks burst in the night sky
the moon seen through a telescope
cells under a microscope
abstract shapes and colours move around
a fire burns
paintings hang in a museum
someone turns the pages of a book
a person writes in a notebook
someone closes a door and leaves
a person stands up and looks out of the window
a person takes a picture with a phone
someone eats a snack while standing in a hallway
a person opens the fridge
someone throws a pillow onto the sofa
a person tidies things on a shelf
someone takes off a jacket
a person sneezes and wipes their nose
a woman wakes up and gets out of bed
a man paints a wall
a plumber repairs a pipe
a man chops wood outside
someone welds metal in a workshop
a woman is talking about a product
a man is explaining what he is doing
a girl is showing her things
a person is working with their hands
a man is standing in a field
a woman is walking down the street
a man is sitting in a chair
two people are fighting
people are laughing
people are dancing
people stroll through a park
a crowd is watching something
a man in a white shirt is talking
a woman in a red dress is talking
a man in a blue shirt points at something
a dark haired woman in black
a man with grey hair is being interviewed
a young man with headphones
a person wearing a mask
a man in a helmet and sunglasses
a close-up of a face
a man falls over
a woman screams in surprise
someone is opening a box
someone is giving instructions
a man narrates a video
different clips are shown one after another
the opening of a programme
a person is using a computer
a man is playing a sport
a band is playing music
food is being cooked
a short animated clip
a talk show
a home video of a family
an educational video
a comedy scene
a view of a place
something is being tested
an old photograph
"""

SENTENCES = tuple(_LINES.splitlines())
